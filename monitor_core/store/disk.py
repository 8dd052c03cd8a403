"""These writes survive a power cut. Zarr's own local store never syncs."""

import asyncio
import os
import secrets
import threading
from functools import partial
from pathlib import Path

from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

from monitor_core.durability import sync_file, sync_path
from monitor_core.sharing import when_free

DRAFT_PREFIX = ".draft-"


class Disk:
    """A file is synced, then renamed into place; ``barrier`` then syncs the folders.

    After a cut, each file is therefore whole, and either old or new; all that was written before
    a barrier is new. Drafts live in the store's root, so that a crash leaves none inside a run.
    """

    def __init__(self, root: Path) -> None:
        self.writes = 0
        self._root = root
        self._unsynced: set[Path] = set()
        self._guard = threading.Lock()

    def write(self, path: Path, data: bytes | memoryview) -> None:
        draft = self._root / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                sync_file(file.fileno())
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
            when_free(lambda: os.replace(draft, path))
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        self.changed(path)

    def changed(self, path: Path) -> None:
        """Notes that ``path`` has appeared or gone. Any folder above it may be new as well."""
        with self._guard:
            self.writes += 1
            for folder in path.parents:
                if folder in self._unsynced:
                    break
                self._unsynced.add(folder)
                if folder == self._root:
                    break

    def barrier(self) -> None:
        for folder in list(self._unsynced):
            if folder.exists():
                sync_path(folder)
            self._unsynced.discard(folder)
            self.writes += 1


class DurableStore(LocalStore):
    """A Zarr store whose writes go through a Disk."""

    def __init__(self, root: Path, disk: Disk) -> None:
        super().__init__(root)
        self._disk = disk

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        read = partial(self.get_sync, key, prototype=prototype, byte_range=byte_range)
        return await asyncio.to_thread(when_free, read)

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(self.set_sync, key, value)

    def set_sync(self, key: str, value: Buffer) -> None:
        self._disk.write(self.root / key, value.as_numpy_array().data)
