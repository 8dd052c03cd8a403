"""Only a run's owner may write to it in a bucket. The fence stops others' writes, however late.

A lease cannot stop a server that was paused between checking it and writing. So:

1. Every write is conditional, on an ETag or on there being no object.
2. That ETag comes from the writer's own last write, or is read *before* the writer sees its own
   name in the run's record. A later owner's write therefore comes after it.
3. No two writes have the same bytes. An ETag is a hash of them, so a later owner who happened to
   write the same (a chunk of zeros, say) would otherwise leave the stale condition true.
4. Nothing is deleted whose name could be used again.

A stale write can thus land only on an object that no later owner has written, and there it
changes nothing that was committed.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3
from monitor_core.store.files import OutageError

if TYPE_CHECKING:
    from obstore import PutMode

_TRIES = 4
_REMEMBERED = 16  # only an array's metadata and its last chunks are written again
_BLANKS = str.maketrans("01", " \t")


@contextmanager
def reaching() -> Iterator[None]:
    """Turns obstore's errors into one that says what to do."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        raise OutageError(s3.explain(error)) from None


async def put_if(
    bucket: S3Store, path: str, data: bytes | bytearray, tag: str | None
) -> str | None:
    """The new ETag, or None if the object does not have ``tag``. No tag stands for no object."""
    mode: PutMode = {"e_tag": tag} if tag else "create"
    with reaching():
        try:
            return (await obstore.put_async(bucket, path, data, mode=mode))["e_tag"]
        except (AlreadyExistsError, PreconditionError):
            return None


def unique_json(data: bytes) -> bytes:
    return data + f"{secrets.randbits(48):048b}".translate(_BLANKS).encode()


class Fence:
    """For the keys under ``prefix``. ``confirm`` raises unless the writer still owns them."""

    def __init__(
        self, bucket: S3Store, prefix: str, confirm: Callable[[], Awaitable[object]]
    ) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._confirm = confirm
        self._tags: dict[str, str] = {}

    async def put(self, key: str, data: bytes) -> None:
        """It makes JSON unique. A chunk is so already, by its last codec."""
        path, tag = f"{self._prefix}/{key}", self._tags.pop(key, None)
        data = unique_json(data) if key == METADATA else data
        for _ in range(_TRIES):
            if new := await put_if(self._bucket, path, data, tag):
                self._tags[key] = new
                if len(self._tags) > _REMEMBERED:
                    del self._tags[next(iter(self._tags))]
                return
            tag = await look_up(self._bucket, path)
            await self._confirm()
        raise OutageError(f"{path} changed in the bucket while it was being written")


async def look_up(bucket: S3Store, path: str) -> str | None:
    """The object's ETag, if there is one."""
    with reaching():
        try:
            return (await obstore.head_async(bucket, path))["e_tag"]
        except FileNotFoundError:
            return None
