"""This module says what it takes for a file or a folder to survive a power cut."""

import errno
import os
import sys
from pathlib import Path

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
