"""Folder names for series and leaves: readable, safe, and distinct in any letter case."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import PurePath

from monitor_core.protocol.layout import METADATA

_LONGEST_BYTES = 80
_NAME_BYTES = 255  # what file systems allow
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³])(\.|$)", re.IGNORECASE)


class Folders:
    """Hands out the names within one group."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {_key(name) for name in (METADATA, *taken)}
        self._suffixes: dict[str, itertools.count[int]] = {}

    def claim(self, text: str) -> str:
        name = stem = _safe(text)
        while _key(name) in self._taken:
            name = f"{stem}_{next(self._suffixes.setdefault(stem, itertools.count(2)))}"
        self._taken.add(_key(name))
        return name


def could_hold(name: str, text: str) -> bool:
    """Whether ``claim(text)`` can give this name."""
    return bool(re.fullmatch(rf"{re.escape(_safe(text))}(_[0-9]+)?", name))


def is_child(name: str) -> bool:
    """Whether ``name``, which may be any text, can only mean an entry of the folder at hand."""
    plain = name.isprintable() and name not in ("", "..") and PurePath(name).name == name
    return plain and len(name.encode()) <= _NAME_BYTES


def inside(name: str) -> str:
    """Checks a name that a run's own files give, since they may come from anyone."""
    if "\\" in name or not is_child(name):
        raise ValueError(f"The run is damaged: it names {name!r}, which lies outside it.")
    return name


def _safe(text: str) -> str:
    text = unicodedata.normalize("NFC", text).replace("/", ".")
    name = "".join(c if c in "-." or unicodedata.category(c)[0] in "LMN" else "_" for c in text)
    name = name.encode()[:_LONGEST_BYTES].decode(errors="ignore")
    name = re.sub(r"\.{2,}", ".", name).strip(".")
    name = re.sub(r"^__+", "_", name)  # Zarr keeps that prefix for itself
    if not name.strip("_"):
        return "value" if not text else "unnamed"
    return f"_{name}" if _RESERVED_ON_WINDOWS.match(name) else name


def _key(name: str) -> str:
    return unicodedata.normalize("NFKD", name.upper().casefold())
