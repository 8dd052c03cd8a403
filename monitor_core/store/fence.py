"""Only a run's owner may write to it in a bucket. The fence stops others' writes, however late.

A lease cannot stop a server that was paused between checking it and writing. So:

1. Every write is conditional, on an ETag or on there being no object.
2. That ETag comes from the writer's own last write, or is read *before* the writer sees its own
   name in the run's record. A later owner's write therefore comes after it.
3. No two writes have the same bytes. An ETag is a hash of them, so a later owner who happened to
   write the same (a chunk of zeros, say) would otherwise leave the stale condition true.
4. Nothing is deleted.

A stale write can thus land only on an object that no later owner has written, and there it
changes nothing that was committed.
"""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import ObjectStore

from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3
from monitor_core.store.files import OutageError

if TYPE_CHECKING:
    from obstore import PutMode

_TRIES = 4
_REMEMBERED = 16  # only an array's metadata and its last chunks are written again
_GZIP_TIME = slice(4, 8)  # a header field that no checksum covers and no reader uses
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


class FencedStore(ObjectStore[S3Store]):
    """The keys under ``prefix``. ``confirm`` raises unless the writer still owns them."""

    def __init__(
        self,
        bucket: S3Store,
        prefix: str,
        confirm: Callable[[], Awaitable[object]],
        on_write: Callable[[], None],
    ) -> None:
        super().__init__(bucket)
        self._prefix = prefix
        self._confirm = confirm
        self._on_write = on_write
        self._tags: dict[str, str | None] = {}
        """None for a key that was read and found missing."""
        self._gzipped = False

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        written = self._tags.get(key)
        with reaching():
            value = await super().get(f"{self._prefix}/{key}", prototype, byte_range)
        if value is None:
            if written and await self.exists(key):  # Zarr would put zeros over its rows
                raise self._wavering(key)
            self._remember(key, self._tags.get(key))
        elif key == METADATA:
            self._note_codecs(value.to_bytes())
        return value

    async def exists(self, key: str) -> bool:
        return await self._look_up(f"{self._prefix}/{key}") is not None

    async def set(self, key: str, value: Buffer) -> None:
        if key == METADATA:
            self._note_codecs(value.to_bytes())
            await self.put(key, unique_json(value.to_bytes()))
        else:
            data = bytearray(value.as_numpy_array().data)
            if self._gzipped:
                data[_GZIP_TIME] = secrets.token_bytes(4)
            await self.put(key, data)

    async def put(self, key: str, data: bytes | bytearray) -> None:
        path, tag = f"{self._prefix}/{key}", self._tags.get(key)
        read_as_missing = tag is None and key in self._tags
        for _ in range(_TRIES):
            if new := await put_if(self.store, path, data, tag):
                self._remember(key, new)
                self._on_write()
                return
            tag = await self._look_up(path)
            await self._confirm()
            if read_as_missing:
                break
        raise self._wavering(key)

    async def delete(self, key: str) -> None:
        """Chunks past an array's end are harmless."""

    async def delete_dir(self, prefix: str) -> None:
        """An array that is made anew is written over."""

    async def _look_up(self, path: str) -> str | None:
        with reaching():
            try:
                return (await obstore.head_async(self.store, path))["e_tag"]
            except FileNotFoundError:
                return None

    def _remember(self, key: str, tag: str | None) -> None:
        self._tags.pop(key, None)
        self._tags[key] = tag
        if len(self._tags) > _REMEMBERED:
            del self._tags[next(iter(self._tags))]

    def _note_codecs(self, metadata: bytes) -> None:
        self._gzipped = json.loads(metadata)["codecs"][-1]["name"] == "gzip"

    def _wavering(self, key: str) -> OutageError:
        return OutageError(f"{self._prefix}/{key} changed in the bucket while it was being written")
