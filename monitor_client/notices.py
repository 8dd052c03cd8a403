"""Messages and warnings for the user, which never block on a stderr that nobody reads.

Warnings go through ``logging``, not ``warnings``: under ``-W error`` they would raise into the
loop, and a blanket ``filterwarnings("ignore")`` would hide that rows are being dropped.
"""

import io
import logging
import os
import select
import stat
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from monitor_core.interrupts import suppress

_log = logging.getLogger("jax_monitor")

_PATIENCE_SECONDS = 1.0
_UNREAD_BYTES = 8_192  # a pipe holds 16 to 64 KiB

_given_up: set[int] = set()


def info(message: str) -> None:
    if _await(sys.stderr):
        # stderr may be closed, or a signal handler may have interrupted a write to it.
        with suppress(OSError, ValueError, RuntimeError):
            sys.stderr.write(f"jax-monitor: {message}\n")
            sys.stderr.flush()


def warn(message: str) -> None:
    """Logs to the handlers that would not block, which the user's own may."""
    text, handlers = "jax-monitor: warning: %s", list(_handlers())
    ready = [handler for handler in handlers if _await(_stream_of(handler))]
    with suppress(Exception):  # a handler's fault would end the loop, or the writer
        if ready == handlers and (handlers or _await(sys.stderr)):
            _log.warning(text, message)
        elif _log.isEnabledFor(logging.WARNING):
            entry = _log.makeRecord(_log.name, logging.WARNING, __file__, 0, text, (message,), None)
            for handler in ready if _log.filter(entry) else ():
                handler.handle(entry)


def may_draw() -> bool:
    """Whether stderr is being read. Bars must not fill a pipe that the program needs too."""
    if not _takes_a_line(sys.stderr, 0.0):
        return False
    with suppress(OSError, ValueError, ImportError):
        import fcntl
        import termios

        if _is_a_file(sys.stderr) and stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode):
            unread = fcntl.ioctl(sys.stderr, termios.FIONREAD, bytes(4))
            return int.from_bytes(unread, sys.byteorder) < _UNREAD_BYTES
    return True


def _handlers() -> Iterator[logging.Handler]:
    """Those that a warning would reach."""
    logger: logging.Logger | None = _log
    while logger:
        yield from (handler for handler in logger.handlers if handler.level <= logging.WARNING)
        logger = logger.parent if logger.propagate else None


def _stream_of(handler: logging.Handler) -> Any:
    """Where it writes. One that does not show that, as absl's and Rich's, may well use stderr."""
    stream = handler.stream if isinstance(handler, logging.StreamHandler) else None
    if _is_a_file(stream) or isinstance(stream, io.StringIO):
        return stream
    return handler if isinstance(handler, logging.FileHandler) else sys.stderr or handler


def _await(stream: Any) -> bool:
    """A slow reader is awaited for a moment. One that has gone costs that moment only once."""
    ready = _takes_a_line(stream, 0.0 if id(stream) in _given_up else _PATIENCE_SECONDS)
    (_given_up.discard if ready else _given_up.add)(id(stream))
    return ready


def _takes_a_line(stream: Any, seconds: float) -> bool:
    with suppress(OSError, ValueError):  # Windows cannot tell
        if _is_a_file(stream):
            return bool(select.select([], [stream], [], seconds)[1])
    return stream is not None


def _is_a_file(stream: Any) -> bool:
    """A notebook's stderr has a descriptor too, but does not write to it."""
    return isinstance(stream, io.TextIOWrapper)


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
