"""Python may run the program's signal handler between any two of our lines on the main thread.

The handler may raise, or call us again. So code that the program's threads run keeps two rules:

1. It lets a handler's exception through, wherever it catches our own.
2. It holds no lock that the writer or the sender needs, and none that is not re-entrant. It waits
   with a ``SignalSafeEvent``.

These functions tell the work of such a handler from ours, without replacing it.
"""

import contextlib
import functools
import inspect
import itertools
import re
import signal
import traceback
from types import CodeType, FrameType, TracebackType

# JAX keeps only the text of an exception in a callback: its frames, and then "Type: message".
_IN_A_CALLBACK = re.compile(r"calling (buffer )?callback: Traceback")
_FRAME = re.compile(r'File "(.*)", line \d+, in (.*)')
_EXIT = re.compile(r"^(KeyboardInterrupt|SystemExit)\b:? ?(.*)", re.MULTILINE)

_seen: set[CodeType] = set()


def running() -> bool:
    """Whether this code was called from a signal handler."""
    # Looking at the arguments of any other frame would keep its variables alive.
    known, stack = _known(), traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code in known and _is_handler(frame) for frame, _ in stack)


def raised(error: BaseException) -> bool:
    """Whether ``error`` came out of a signal handler, as itself or wrapped by JAX."""
    if _is_from_jax(error):
        known = {(code.co_filename, code.co_name) for code in _known()}
        if unwrap(error) is not error or known.intersection(_FRAME.findall(str(error))):
            return True
    # The first frame is the one that caught it, which may itself be a handler.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_handler, frames[1:]))


def unwrap(error: BaseException) -> BaseException:
    """The exit or Ctrl-C that JAX has wrapped in ``error``, or else ``error``."""
    if not _is_from_jax(error) or not (match := _EXIT.search(str(error))):
        return error
    kind, code = match[1], match[2].strip()
    if kind == "KeyboardInterrupt":
        return KeyboardInterrupt()
    if re.fullmatch(r"-?\d+", code):
        return SystemExit(int(code))
    return SystemExit() if code in ("", "None") else SystemExit(code)


class suppress(contextlib.suppress):  # noqa: N801
    """As ``contextlib.suppress``, but for what a signal handler raises."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        return bool(error and super().__exit__(kind, error, traceback) and not raised(error))


def _is_from_jax(error: BaseException) -> bool:
    """JAX's fast dispatch raises a plain ValueError in place of its own class."""
    if type(error) is ValueError:
        return bool(_IN_A_CALLBACK.search(str(error)))
    return type(error).__name__ == "JaxRuntimeError"


def _is_handler(frame: FrameType) -> bool:
    """A handler's arguments are the signal's number, and the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    if any(name not in values for name in filter(None, [*names, rest])):  # it has deleted them
        return frame.f_code in _known()
    more = values[rest] if rest else ()
    given = [*(values[name] for name in names), *(more if type(more) is tuple else ())]
    pairs = itertools.pairwise(given)
    return any(isinstance(a, int) and b is not None and b is frame.f_back for a, b in pairs)


def _known() -> set[CodeType]:
    """The handlers' code. Earlier ones are remembered, since a handler may uninstall itself."""
    for handler in map(signal.getsignal, signal.valid_signals()):
        while isinstance(handler, functools.partial):
            handler = handler.func
        for function in (handler, type(handler).__call__):
            if isinstance(code := getattr(function, "__code__", None), CodeType):
                _seen.add(code)
    return _seen.copy()
