"""Keeps the bulky parts of a running run's record in files of their own.

Every commit rewrites the record, and labels or a config can take megabytes. So while a run is
running, the record only names a file for each such part. An ended run has them all in place again.

A file's name is random, and never used again. So it needs no fence, and may go once the record no
longer names it. A reader who then misses it reads the record again.
"""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from monitor_core.protocol.layout import METADATA, STRING_FORMAT
from monitor_core.protocol.limits import KIB
from monitor_core.store.files import Files
from monitor_core.store.folders import inside
from monitor_core.store.record import bulky_parts, decode_group

FOLDER = ".aside"
_BULKY_BYTES = 8 * KIB
_FIELD = "aside"


class MissingPartError(ValueError):
    """Its text is the key of the file."""


def read_attributes(fetch: Callable[[str], bytes]) -> dict[str, Any]:
    """A run's attributes, with every part in its place."""
    return read(fetch)[0]


def read(fetch: Callable[[str], bytes]) -> tuple[dict[str, Any], set[str]]:
    """Also the files that had parts. Raises ValueError or KeyError for a run that is damaged."""
    data = fetch(METADATA)
    while True:
        attributes = decode_group(data)
        commit = attributes.get("commit")
        if not isinstance(commit, dict) or (aside := commit.pop(_FIELD, None)) is None:
            return attributes, set()
        try:
            for name, path in aside["files"].items():
                part = json.loads(fetch(f"{FOLDER}/{inside(name)}"))
                attributes = _with(attributes, path, part)
            return attributes | {"format": aside["format"]}, set(aside["files"])
        except FileNotFoundError as error:
            if data == (data := fetch(METADATA)):
                raise MissingPartError(f"{FOLDER}/{name}") from error
        except (TypeError, AttributeError) as error:
            raise ValueError(f"{_FIELD} has the wrong form") from error


class Aside:
    """The writer's side. A part that is the same object as last time is taken to be unchanged."""

    def __init__(self, files: Files, stored: set[str]) -> None:
        self._files = files
        self._stored = stored
        self._parts: dict[tuple[str, ...], tuple[object, str | None]] = {}
        """Each with its file, or None if it is small."""

    def slim(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """What to write as the record. The files that it names are synced."""
        known, self._parts = self._parts, {}
        if attributes["status"] != "running":
            return attributes
        parts = {
            path: known[path] if path in known and known[path][0] is part else self._put(part)
            for path, part in bulky_parts(attributes).items()
        }
        self._files.barrier()
        self._parts = parts
        if not (files := {name: path for path, (_, name) in parts.items() if name}):
            return attributes
        aside = {"format": attributes["format"], "files": files}
        for path in files.values():
            attributes = _with(attributes, path, None)
        # An earlier release would take the run for one without those parts.
        return _with(attributes, ("commit", _FIELD), aside) | {"format": STRING_FORMAT}

    def tidy(self) -> None:
        """Call once that record is stored."""
        named = {name for _, name in self._parts.values() if name}
        for name in self._stored - named:
            with suppress(OSError):
                self._files.remove(f"{FOLDER}/{name}")
        if self._stored and not named:
            with suppress(OSError):
                self._files.discard(FOLDER)
        self._stored = named

    def forget(self) -> None:
        """Call if someone else has changed the run's files."""
        self._parts = {}

    def _put(self, part: object) -> tuple[object, str | None]:
        if len(data := json.dumps(part, allow_nan=False).encode()) < _BULKY_BYTES:
            return part, None
        self._stored.add(name := secrets.token_hex(8))
        self._files.write(f"{FOLDER}/{name}", data)
        return part, name


def _with(tree: Mapping[str, Any], path: Sequence[str], value: object) -> dict[str, Any]:
    first, *rest = path
    return {**tree, first: _with(tree[first], rest, value) if rest else value}
