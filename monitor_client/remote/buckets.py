"""This module reaches an S3 bucket, with the usual AWS_* settings."""

import os
import re
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from obstore.store import S3Store

_ADDRESS = re.compile(r"s3://([A-Za-z0-9._-]+)(/[^?#]*)?")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# obstore would retry for three minutes, during which nobody is told what is wrong.
_RETRIES = 3
_RETRY_TIME = timedelta(seconds=5)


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
            f"{url} cannot be used ({cause(error)}). Check it, and the AWS_* variables."
        ) from None


def cause(error: BaseException) -> str:
    """One line of an error of obstore's, which goes on with a page of Rust structures."""
    text = str(error).partition("Debug source")[0]
    if refusal := re.search(r"<Code>(.*?)</Code>", text):
        return f"S3 answered {refusal[1]}"
    return " ".join(text.rpartition(" - ")[2].split())[:200]
