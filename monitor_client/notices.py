"""All that the client tells the user goes through this module.

Warnings go through ``logging``, not ``warnings``: under ``-W error`` they would raise into the
loop, and a blanket ``filterwarnings("ignore")`` would hide that rows are being dropped.
"""

import io
import logging
import os
import select
import stat
import sys
from collections.abc import Hashable
from contextlib import suppress

_log = logging.getLogger("jax_monitor")

_PATIENCE_SECONDS = 1.0
_UNREAD_BYTES = 8_192  # a pipe holds 16 to 64 KiB

_given_up = False


def say(message: str) -> None:
    if _await_stderr():
        with suppress(OSError, ValueError):  # stderr may be closed
            sys.stderr.write(f"jax-monitor: {message}\n")
            sys.stderr.flush()


def warn(message: str) -> None:
    if _log.hasHandlers() or _await_stderr():
        _log.warning("jax-monitor: warning: %s", message)


def may_draw() -> bool:
    """Whether stderr is being read. Bars must not fill a pipe that the program needs too."""
    if not _takes_a_line(0.0):
        return False
    with suppress(OSError, ValueError, ImportError):
        import fcntl
        import termios

        if _is_a_file() and stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode):
            unread = fcntl.ioctl(sys.stderr, termios.FIONREAD, bytes(4))
            return int.from_bytes(unread, sys.byteorder) < _UNREAD_BYTES
    return True


def _await_stderr() -> bool:
    """A slow reader is awaited for a moment. One that has gone costs that moment only once."""
    global _given_up
    _given_up = not _takes_a_line(0.0 if _given_up else _PATIENCE_SECONDS)
    return not _given_up


def _takes_a_line(seconds: float) -> bool:
    with suppress(OSError, ValueError):  # Windows cannot tell
        if _is_a_file():
            return bool(select.select([], [sys.stderr], [], seconds)[1])
    return sys.stderr is not None


def _is_a_file() -> bool:
    """A notebook's stderr has a descriptor too, but does not write to it."""
    return isinstance(sys.stderr, io.TextIOWrapper)


class Once:
    """Warns once for each topic."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def reset(self, topic: Hashable) -> None:
        self._topics.discard(topic)
