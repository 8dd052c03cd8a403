"""Finds a run's files in a folder, on a server or in a bucket, and lets Zarr fetch them."""

import asyncio
import builtins
import os
import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol
from urllib.parse import quote, unquote, urlsplit

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from monitor_client import settings
from monitor_client.filesystem.sharing import when_free
from monitor_client.protocol.layout import METADATA
from monitor_client.remote import buckets, rest
from monitor_client.settings import Server


class Place(Protocol):
    @property
    def run_id(self) -> str: ...

    def fetch(self, key: str) -> bytes:
        """Raises FileNotFoundError for a file that is not there."""


@dataclass(frozen=True)
class OnDisk:
    path: Path

    @property
    def run_id(self) -> str:
        return self.path.resolve().name

    def fetch(self, key: str) -> bytes:
        return when_free((self.path / key).read_bytes)


@dataclass(frozen=True)
class Served:
    server: Server
    run_id: str

    def fetch(self, key: str) -> bytes:
        return rest.request(self.server, "GET", f"{rest.run_path(self.run_id)}/zarr/{quote(key)}")


@dataclass(frozen=True)
class InBucket:
    store: Any
    url: str
    folder: str = ""
    """The run's, with a slash after it, if ``url`` is that of its store."""

    @property
    def run_id(self) -> str:
        return f"{self.url}/{self.folder}".rstrip("/").rpartition("/")[2]

    def fetch(self, key: str) -> bytes:
        return buckets.fetch(self.store, self.url, self.folder + key)


def locate(source: object) -> Place:
    """``source`` is a run's folder, its URL, or the ``Run`` itself."""
    address = getattr(source, "url", source)
    if not isinstance(address, str | os.PathLike) or not address:
        raise TypeError(
            f"{source!r} is not a run. Pass its folder, such as runs/<id>, or its URL, run.url."
        )
    text = os.fspath(address)
    if text.startswith("s3://"):
        return InBucket(buckets.connect(text), text.rstrip("/"))
    if text.startswith("file://"):
        return _folder(Path(unquote(urlsplit(text).path)))
    if "://" not in text and (os.path.exists(text) or not re.match(r"[^/]+:\d+/", text)):
        return _folder(Path(text))
    if not (match := re.fullmatch(r"([^?#]*?)(?:/api)?/runs/([^/?#]+)/?(\?[^#]*)?(#.*)?", text)):
        raise ValueError(
            f"{text.partition('?')[0]} is not a run's URL. That is run.url, the address of its "
            "page, which ends in /runs/<id>."
        )
    return Served(settings.server(match[1] + (match[3] or "")), unquote(match[2]))


def _folder(path: Path) -> OnDisk:
    path = path.expanduser().absolute()
    if (path / METADATA).is_file():
        return OnDisk(path)
    if inside := sorted(found.parent for found in path.glob(f"*/{METADATA}")):
        raise FileNotFoundError(f"{path} is a store. Pass one of its runs, such as {inside[-1]}.")
    raise FileNotFoundError(
        f"There is no run at {path}. Pass <store>/<id> or the run's URL; `jax-monitor runs` lists "
        "the ids."
    )


class ArrayStore(Store):
    """One array's files. All its chunks were written, so a missing one is an error, not zeros."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, place: Place, prefix: str) -> None:
        super().__init__(read_only=True)
        self._place, self._prefix = place, prefix

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        if byte_range is not None:  # only shards are read in parts, and a run has none
            self._refuse()
        data = await asyncio.to_thread(self._place.fetch, f"{self._prefix}/{key}")
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        self._refuse()

    async def set(self, key: str, value: Buffer) -> None:
        self._refuse()

    async def delete(self, key: str) -> None:
        self._refuse()

    def list(self) -> AsyncIterator[str]:
        self._refuse()

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        self._refuse()

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise NotImplementedError("This store only reads whole files.")
