"""A store in an S3 bucket, which several servers may share."""

import atexit
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import obstore
from obstore.store import S3Store
from zarr.core.sync import sync

from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3
from monitor_core.store.fence import Fence, look_up, put_if, reaching, unique_json
from monitor_core.store.files import InBucket, Listable, OutageError, StoreError, SupersededError
from monitor_core.store.folders import is_child

_REVISIONS = 32

_PARTING_SECONDS = 0.2

# A thread of obstore's is still in Python just after it has given a result. If the interpreter ends
# at that moment, as after a refusal at the start, the process aborts.
atexit.register(time.sleep, _PARTING_SECONDS)


class BucketFiles:
    def __init__(self, bucket: S3Store, url: str, run_id: str) -> None:
        self.id = run_id
        self.owner: str | None = secrets.token_hex(8)
        self.place: Listable = InBucket(bucket, url, f"{run_id}/")
        self.writes = self.written = 0
        self._bucket = bucket
        self._url = url
        self._record_tag: str | None = None
        self._fences: dict[str, Fence] = {}

    def describe(self, key: str = "") -> str:
        return f"{self._url}/{self.id}/{key}".rstrip("/")

    def exists(self) -> bool:
        return sync(self._get(METADATA))[0] is not None

    def is_empty(self, folder: str = "") -> bool:
        with reaching():
            return not any(obstore.list(self._bucket, f"{self.id}/{folder}", chunk_size=1))

    def folders(self) -> list[str]:
        return _folders(self._bucket, f"{self.id}/")

    def read(self, key: str) -> bytes | None:
        data, tag = sync(self._get(key))
        if key == METADATA and not self.writes:
            self._record_tag = tag  # the version that a claim replaces
        elif key != METADATA and data is None and sync(look_up(self._bucket, f"{self.id}/{key}")):
            raise OutageError(f"{self.describe(key)} was missing for a moment")
        return data

    def write(self, key: str, data: bytes | memoryview) -> None:
        data = bytes(data)
        sync(self._write_record(data) if key == METADATA else self._write_below(key, data))

    def discard(self, key: str) -> None:
        """Leaves it, to be written over."""

    def remove(self, key: str) -> None:
        with reaching():
            obstore.delete(self._bucket, f"{self.id}/{key}")

    def barrier(self) -> None:
        """S3 answers a write only once it is durable."""

    def abandon(self) -> None:
        """No write waits."""

    async def _get(self, key: str) -> tuple[bytes | None, str | None]:
        data, tag = await get(self._bucket, f"{self.id}/{key}")
        return (None, None) if key == METADATA and data and s3.is_stub(data) else (data, tag)

    async def _write_record(self, data: bytes) -> None:
        path = f"{self.id}/{METADATA}"
        tag = await put_if(self._bucket, path, unique_json(data), self._record_tag)
        # A write of our own may have landed although its answer was lost.
        tag = tag or await put_if(self._bucket, path, unique_json(data), await self._confirm())
        if tag is None:
            await self._confirm()
            raise OutageError(f"{self.describe(METADATA)} changed while it was being written")
        self._record_tag = tag
        self._count(data)

    async def _write_below(self, key: str, data: bytes) -> None:
        folder, _, name = key.rpartition("/")
        if folder not in self._fences:
            self._fences[folder] = Fence(self._bucket, f"{self.id}/{folder}", self._confirm)
        await self._fences[folder].put(name, data)
        self._count(data)
        if name == METADATA and "/" not in folder:
            # Whoever takes over from now on finds this group, and so knows whose its arrays are.
            await self._confirm()

    async def _confirm(self) -> str | None:
        """The record's ETag, if it still names this owner."""
        data, tag = await self._get(METADATA)
        with suppress(ValueError, KeyError, TypeError):
            if data and json.loads(data)["attributes"]["commit"]["owner"] == self.owner:
                return tag
        raise SupersededError

    def _count(self, data: bytes) -> None:
        self.writes += 1
        self.written += len(data)


class BucketRoot:
    def __init__(self, bucket: S3Store, url: str) -> None:
        self.bucket = bucket
        self._url = url
        try:
            self._probe()
        except OutageError as error:
            raise StoreError(f"--store {url}: {error}.") from None

    def files(self, run_id: str) -> BucketFiles:
        return BucketFiles(self.bucket, self._url, run_id)

    def names(self) -> list[str]:
        """Some may have no record: to ask would take a request for each."""
        return [name for name in _folders(self.bucket, None) if not name.startswith(".")]

    def read(self, run_id: str, key: str) -> bytes | None:
        return self.files(run_id).read(key) if all(map(is_child, key.split("/"))) else None

    def children(self, key: str) -> list[str]:
        return _folders(self.bucket, f"{key}/")

    def revise(self, key: str, revise: Callable[[bytes | None], bytes | None]) -> bytes | None:
        for _ in range(_REVISIONS):
            old, tag = sync(get(self.bucket, key))
            if (new := revise(old)) is None or sync(put_if(self.bucket, key, new, tag)):
                return new or old
        raise OutageError(f"{self._url}/{key} changes faster than it can be written")

    def check(self) -> None:
        with reaching():
            obstore.list_with_delimiter(self.bucket, ".probe/")

    def _probe(self) -> None:
        """Some stores that speak S3 ignore conditions, which would fence nothing."""
        path = f".probe/{secrets.token_hex(8)}"

        def put(tag: str | None) -> str | None:
            return sync(put_if(self.bucket, path, secrets.token_bytes(8), tag))

        first = put(None)
        self.check()
        honoured = first and not put(None) and put(first) and not put(first)
        with reaching():
            obstore.delete(self.bucket, path)
        if not honoured:
            raise StoreError(
                f"--store {self._url}: this object store ignores the conditions of writes. "
                f"{s3.NEEDS_CONDITIONS}."
            )


async def get(bucket: S3Store, path: str) -> tuple[bytes | None, str | None]:
    """An object and its ETag."""
    with reaching(), suppress(FileNotFoundError):
        response = await obstore.get_async(bucket, path)
        tag = response.meta["e_tag"]
        return bytes(await response.bytes_async()), tag
    return None, None


def _folders(bucket: S3Store, prefix: str | None) -> list[str]:
    with reaching():  # obstore follows S3's pages of 1,000 to the end
        found = obstore.list_with_delimiter(bucket, prefix)["common_prefixes"]
    return [path.rpartition("/")[2] for path in found]
