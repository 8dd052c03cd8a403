"""Finds the run that a user names by its folder, its address or its place in a bucket."""

import json
import os
import re
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self
from urllib.parse import quote, unquote, urlsplit

from monitor_client import connection
from monitor_core import settings
from monitor_core.protocol.layout import METADATA
from monitor_core.settings import Server
from monitor_core.store import s3
from monitor_core.store.files import InBucket, OnDisk, Place


@dataclass(frozen=True)
class Served:
    server: Server
    run_id: str
    small_files: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    is_remote: ClassVar[bool] = True

    def describe(self, key: str) -> str:
        return f"{self.run_id}/{key} in the server's store"

    def fetch(self, key: str) -> bytes:
        return self.small_files.get(key) or self._get(f"zarr/{quote(key)}")

    def preloaded(self) -> Self:
        found = json.loads(self._get("small-files"))
        return replace(self, small_files={key: b64decode(text) for key, text in found.items()})

    def _get(self, path: str) -> bytes:
        path = f"{connection.run_path(self.run_id)}/{path}"
        return connection.request(self.server, "GET", path, keep_alive=True)


def locate(source: object) -> Place:
    """``source`` is a run's folder, its URL, or the ``Run`` itself."""
    if isinstance(source, Served | OnDisk | InBucket):
        return source
    address = getattr(source, "url", source)
    if not isinstance(address, str | os.PathLike) or not address:
        raise TypeError(
            f"{source!r} is not a run. Pass its folder, such as runs/<id>, or its URL, run.url."
        )
    text = os.fspath(address)
    if text.startswith("s3://"):
        return InBucket(s3.connect(text), text.rstrip("/"))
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
