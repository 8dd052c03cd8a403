import pytest

from monitor_core import settings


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


@pytest.mark.parametrize("typed", ["a+b/c=", "a%2Bb%2Fc%3D"])
def test_a_token_in_an_address_may_hold_a_plus(typed):
    assert settings.server(f"http://node7/?token={typed}").token == "a+b/c="


@pytest.mark.parametrize(
    ("spellings", "meaning"), [("1 true T Yes y ON", True), ("0 False f no N off", False)]
)
def test_yes_and_no_have_their_usual_spellings(monkeypatch, spellings, meaning):
    for typed in spellings.split():
        monkeypatch.setenv("JAX_MONITOR_DISABLED", typed)
        assert settings.disabled() is meaning


def test_a_misspelt_no_does_not_turn_recording_off(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "flase")

    with pytest.raises(ValueError, match=r"JAX_MONITOR_DISABLED is 'flase'\. Set it to 1 or 0"):
        settings.disabled()
