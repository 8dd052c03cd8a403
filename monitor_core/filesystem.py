"""Syncing and replacing files, where operating systems differ.

Windows will not replace or move a file that is being read, nor read one that is being replaced. The
reader may be a virus scanner. Each of them lets go in a moment, so ``when_free`` waits for that.

NFS remembers for up to a minute that a file was missing, and calls one stale that another machine
has replaced. It asks its server again when a file or a folder is opened, which ``when_free`` does.
"""

import errno
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

if sys.platform != "win32":
    import fcntl

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)


def sync_file(descriptor: int) -> None:
    """On macOS, ``fsync`` leaves the data in the drive's own cache."""
    if sys.platform != "win32" and (full := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, full)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as it is on some network file systems
                raise
        else:
            return
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """For a folder, that is the names in it."""
    folder = path.is_dir()
    if folder and sys.platform == "win32":  # it cannot open one
        return
    descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


_PATIENCE_SECONDS = 2.0 if sys.platform == "win32" else 0.0
_PAUSE_SECONDS = 0.01
_STALE_TRIES = 8
_Value = TypeVar("_Value")


def is_gone(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def when_free(action: Callable[[], _Value]) -> _Value:
    """Does ``action``, which opens, replaces or moves a file."""
    deadline, refreshed, stale = time.monotonic() + _PATIENCE_SECONDS, set(), 0
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_PAUSE_SECONDS)
        except FileNotFoundError as error:
            parents = Path(error.filename).parents if isinstance(error.filename, str) else ()
            if (nearest := next(filter(refresh, parents), None)) is None or nearest in refreshed:
                raise
            refreshed.add(nearest)
        except OSError as error:
            if error.errno != errno.ESTALE or (stale := stale + 1) > _STALE_TRIES:
                raise


def refresh(folder: Path) -> bool:
    """Has NFS forget what it wrongly remembers of a folder's entries. False if it is not there."""
    try:
        os.scandir(folder).close()
    except OSError:
        return False
    return True
