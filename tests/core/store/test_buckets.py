"""What a bucket's refusals become, for a reader and for the server."""

from contextlib import ExitStack

import pytest

import monitor_client as mc
from monitor_core.store.root import Store, StoreError

from harness import s3


@pytest.fixture
def refuse(monkeypatch):
    with ExitStack() as stack:

        def start(status, code):
            for name, value in stack.enter_context(s3.refusing(status, code)).items():
                monkeypatch.setenv(name, value)

        yield start


@pytest.mark.parametrize(
    ("status", "code", "kind", "advice"),
    [
        (403, "AccessDenied", PermissionError, "AccessDenied.*AWS_ACCESS_KEY_ID"),
        (403, "", PermissionError, "HTTP 403.*AWS_ACCESS_KEY_ID"),
        (400, "ExpiredToken", OSError, "ExpiredToken.*AWS_SESSION_TOKEN"),
        (404, "NoSuchKey", FileNotFoundError, "no s3://b/p/id/zarr.json.*lists the ids"),
        (404, "NoSuchBucket", FileNotFoundError, "bucket does not exist.*AWS_ENDPOINT_URL"),
        (301, "PermanentRedirect", OSError, "AWS_REGION"),
        (400, "Other", OSError, "failed a request .S3 answered Other"),
    ],
)
def test_open_run_gives_the_cause_and_the_fix_in_one_line(refuse, status, code, kind, advice):
    refuse(status, code)

    with pytest.raises(kind, match=advice) as raised:
        mc.open_run("s3://b/p/id/")

    assert "s3://b/p/id" in str(raised.value)
    assert ("\n" in str(raised.value), raised.value.__suppress_context__) == (False, True)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (501, "NotImplemented", "no conditional writes.*If-Match.*Upgrade"),
        (501, "", "no conditional writes .S3 answered HTTP 501"),
        (404, "NoSuchBucket", "does not exist.*Make it"),
    ],
)
def test_a_server_says_why_it_cannot_use_a_bucket(refuse, status, code, advice):
    refuse(status, code)

    with pytest.raises(StoreError, match=advice):
        Store("s3://b/p")
