"""Keeps Zarr from taking a missing or short chunk of committed rows for zeros."""

import re
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath, WrapperStore

from monitor_core.store import damage
from monitor_core.store.files import DamagedRunError, OutageError


def guarded(array: "zarr.Array[Any]", rows: int, where: str) -> "zarr.Array[Any]":
    """The same array, whose first ``rows`` must be there. ``where`` is its path, for messages."""
    chunking = damage.Chunking(array.metadata.to_dict())
    path = StorePath(_Guard(array.store, chunking, rows, where))
    return zarr.Array(zarr.AsyncArray(array.metadata, path, array.config))


class _Guard(WrapperStore[Store]):
    def __init__(self, store: Store, chunking: damage.Chunking, rows: int, where: str) -> None:
        super().__init__(store)
        self._chunking, self._rows, self._where = chunking, rows, where

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if not self._has_rows(key):
            return None  # whatever an unfinished commit left there is of no use
        value = await self._store.get(key, prototype, byte_range)
        if value is None and await self._store.exists(key):
            raise OutageError(f"{self._where}/{key} was missing for a moment")
        return self._checked(key, value)

    def get_sync(self, key: str, **options: Any) -> Buffer | None:
        """Zarr takes this way, if it is set to, where the store has it too."""
        store: Any = self._store
        return self._checked(key, store.get_sync(key, **options)) if self._has_rows(key) else None

    def _has_rows(self, key: str) -> bool:
        return int(re.findall(r"\d+", key)[0]) * self._chunking.shape[0] < self._rows

    def _checked(self, key: str, value: Buffer | None) -> Buffer:
        if value is None:
            raise DamagedRunError.at(f"{self._where}/{key}", "is missing")
        if not self._chunking.holds(value.as_numpy_array().data):
            raise DamagedRunError.at(f"{self._where}/{key}", "is cut short")
        return value
