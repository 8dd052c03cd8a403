"""Finds the files that may hold runs, by their names, with none of their libraries."""

import os
from collections.abc import Iterator
from pathlib import Path

_NETCDF_SUFFIXES = (".nc", ".nc4", ".netcdf", ".cdf")
_HDF5 = b"\x89HDF"


def search(source: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
    """The event files by their folders, and the netCDF files."""
    if source.is_dir():
        files = list(_files_under(source))
    else:
        with source.open("rb") as file:
            if file.read(len(_HDF5)) == _HDF5:
                return {}, [source]
        files = [source]
    logs: dict[Path, list[Path]] = {}
    for path in files:
        if "tfevents" in path.name and not path.name.endswith(".profile-empty"):
            logs.setdefault(path.parent, []).append(path)
    return logs, [path for path in files if path.suffix.lower() in _NETCDF_SUFFIXES]


def _files_under(root: Path) -> Iterator[Path]:
    """People gather runs by links, which may lead in a circle. macOS and rsync add hidden files."""
    seen = set()
    for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        # So that a run has its own name, and not that of a link such as "latest".
        folders.sort(key=lambda name: (os.path.islink(os.path.join(folder, name)), name))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _raise(error: OSError) -> None:
    raise error
