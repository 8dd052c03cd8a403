import pytest

from monitor_client import settings


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("", "http://127.0.0.1:8765"),
        ("node7", "http://node7:8765"),
        (" localhost:9000/ ", "http://localhost:9000"),
        ("ws://node7:9000", "http://node7:9000"),
        ("HTTP://Node7", "http://node7"),
        ("wss://hub.example/user/a b/proxy/8765/", "https://hub.example/user/a%20b/proxy/8765"),
        ("[::1]:9000", "http://[::1]:9000"),
        ("http://node7:9000/?token=abc", "http://node7:9000"),
    ],
)
def test_the_address_is_read_as_people_type_it(monkeypatch, typed, url):
    monkeypatch.setenv("JAX_MONITOR_URL", typed)

    assert settings.server().url == url
    assert settings.server().token == ("abc" if "token" in typed else None)


@pytest.mark.parametrize(
    "typed", ["ftp://a", "a:b", "http://", "a b", "me:secret@a", "a:0x?token=secret"]
)
def test_a_bad_address_is_refused_without_repeating_secrets(typed):
    with pytest.raises(ValueError, match="host:port") as error:
        settings.server(typed)
    assert "secret" not in str(error.value)
