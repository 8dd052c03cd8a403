"""Reaches an S3 bucket, with the usual AWS_* settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from http import HTTPStatus
from typing import TYPE_CHECKING

from monitor_core.protocol.layout import METADATA

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

_ADDRESS = re.compile(r"s3://([A-Za-z0-9._-]+)(/[^?#]*)?")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# obstore would retry for three minutes, during which nobody is told what is wrong.
_RETRIES = 3
_RETRY_TIME = timedelta(seconds=5)
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
STUB_KEY = "deleted"
"""It comes first in the stub that takes the place of a deleted run's record."""
NEEDS_CONDITIONS = (
    "Runs are safe only where writes heed If-Match and If-None-Match. Upgrade the object store, or "
    "pass another one or a folder as --store"
)


def connect(url: str) -> "S3Store":
    """The objects under ``s3://bucket/prefix``. Sends no request."""
    if not (address := _ADDRESS.fullmatch(url)):
        shown = re.sub(r"\?.*|[^/]*@", "", url)
        raise ValueError(
            f"{shown!r} is not a bucket's address. Write it as s3://bucket/prefix, and put the "
            "endpoint and the credentials in the AWS_* variables."
        )
    try:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store
    except ImportError:
        raise ImportError(f"{url} needs obstore: pip install 'jax-monitor[s3]'") from None
    plain = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS)
    try:
        return S3Store(
            address[1],
            prefix=(address[2] or "").strip("/") or None,
            client_options={"allow_http": plain},
            retry_config={"max_retries": _RETRIES, "retry_timeout": _RETRY_TIME},
        )
    except (BaseError, ValueError) as error:
        raise ValueError(
            f"{url} cannot be used ({_cause(error)}). Check it, and the AWS_* variables."
        ) from None


def fetch(store: "S3Store", url: str, key: str) -> bytes:
    """Raises FileNotFoundError for what is not there, or another OSError."""
    with _asking(url, key):
        data = bytes(store.get(key).bytes())
    if key.rpartition("/")[2] == METADATA and is_stub(data):
        raise FileNotFoundError(
            f"The run of {url}/{key} was deleted. If it is in the server's bin, restore it there."
        )
    return data


def is_stub(data: bytes) -> bool:
    return data.startswith(f'{{"{STUB_KEY}"'.encode())


def peek(store: "S3Store", url: str, key: str, end: slice) -> tuple[int, bytes]:
    """An object's size, and its first or last bytes."""
    with _asking(url, key):
        try:
            answer = store.get(
                key, options={"range": (0, end.stop) if end.stop else {"suffix": -end.start}}
            )
        except Exception:
            if store.head(key)["size"] == 0:  # no range of that can be had
                return 0, b""
            raise
        return answer.meta["size"], bytes(answer.bytes())


def objects(store: "S3Store", url: str, prefix: str) -> list["ObjectMeta"]:
    with _asking(url, prefix):
        return list(store.list(prefix or None).collect())


@contextmanager
def _asking(url: str, key: str) -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except FileNotFoundError as error:
        if _lacks_bucket(error):
            raise FileNotFoundError(f"{url}: {explain(error)}.") from None
        raise FileNotFoundError(
            f"There is no {url}/{key}. Pass a run as s3://bucket/prefix/<id>, where the first part "
            "is the server's --store; `jax-monitor runs` lists the ids."
        ) from None
    except BaseError as error:
        raise _failure(url, error) from None


def folders(store: "S3Store", url: str) -> list[str]:
    """Those right under ``url``, but for the server's own."""
    from obstore.exceptions import BaseError

    try:
        found = store.list_with_delimiter()["common_prefixes"]
    except (BaseError, FileNotFoundError) as error:
        raise _failure(url, error) from None
    return [name for name in found if not name.startswith(".")]


def _failure(url: str, error: BaseException) -> OSError:
    kind = PermissionError if _status(error) in _DENIALS else ConnectionError
    return kind(f"{url}: {explain(error)}.")


def explain(error: BaseException) -> str:
    """The cause of an error of obstore's and its fix, as a sentence without the full stop."""
    status, cause = _status(error), _cause(error)
    if status in _DENIALS or "Token" in cause:  # an expired one gets 400
        return (
            f"the bucket refused access ({cause}). Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_SESSION_TOKEN, and the rights that they have under this prefix"
        )
    if _lacks_bucket(error):
        return (
            f"the bucket does not exist ({cause}). Make it, or check its name and AWS_ENDPOINT_URL"
        )
    if status == HTTPStatus.NOT_IMPLEMENTED and "performing PUT" in str(error):
        return f"this object store has no conditional writes ({cause}). {NEEDS_CONDITIONS}"
    if "region" in cause or "AuthorizationHeaderMalformed" in cause:
        return f"the bucket seems to be in another region ({cause}). Set AWS_REGION to its own"
    fault = "failed a request" if status else "cannot be reached"
    return f"the bucket {fault} ({cause}). Check the object store, and the AWS_* settings"


def _lacks_bucket(error: BaseException) -> bool:
    return "<Code>NoSuchBucket</Code>" in str(error)


def _status(error: BaseException) -> int | None:
    """obstore gives it only in its text."""
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _cause(error: BaseException) -> str:
    """One line of an error of obstore's, which goes on with a page of Rust structures."""
    text = str(error).partition("Debug source")[0]
    if refusal := re.search(r"<Code>(.*?)</Code>", text):
        return f"S3 answered {refusal[1]}"
    if status := _status(error):
        return f"S3 answered HTTP {status}"
    return " ".join(text.rpartition(" - ")[2].split())[:200]
