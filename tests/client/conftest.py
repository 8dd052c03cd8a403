import pytest


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """A loop that buffered() fails to rewrite still gives the right rows, which would hide it."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "could not rewrite" in r.message]
