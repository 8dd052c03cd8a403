"""Learns the exit code from the ``SystemExit``, since Python hides it from exit hooks.

To find its exit code, the interpreter reads ``code`` from the exception that has ended the program.
It does so with no Python code on the stack, which is true of no other read. So ``code`` becomes a
property that notices this. An exit that is caught, or that ends only a thread, is never read so.
"""

import ctypes
import functools
import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import Any, NoReturn

_CODE = vars(SystemExit)["code"]
_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


def watch(on_exit: Callable[[SystemExit], None]) -> None:
    """Has ``on_exit`` called, before the exit hooks, with the exception that ends the program."""

    def read(error: SystemExit) -> Any:
        if sys._getframe().f_back is None:
            with suppress(Exception):  # it would change the exit code
                on_exit(_with_callers(error))
        return _CODE.__get__(error)

    # Python offers the attributes of a built-in type only through a view that is read-only.
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def of_worker() -> SystemExit | None:
    """For an exit hook in a forked worker of ``multiprocessing``, which raises none.

    Since Python 3.12 such a worker runs its hooks after it has handled its error, and then passes
    its variable ``code`` to ``os._exit``.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_bootstrap":  # it has no code yet
            break
        if frame.f_globals.get("__name__") in _FORKERS and "code" in frame.f_locals:
            return SystemExit(frame.f_locals["code"])
    return None


def _with_callers(error: SystemExit) -> SystemExit:
    """Python 3.11 has given it a traceback only as far as it was last caught."""
    trace = error.__traceback__
    while trace and (caller := trace.tb_frame.f_back):
        trace = TracebackType(trace, caller, caller.f_lasti, caller.f_lineno or 0)
    return error.with_traceback(trace)


def wrap_sys_exit() -> None:
    """In Python 3.11, ``sys.exit`` makes no exception object unless something catches it.

    It must be wrapped on import, since ``sys.exit(main())`` looks it up before ``main`` runs.
    """
    if sys.version_info >= (3, 12):
        return
    original = sys.exit

    @functools.wraps(original)
    def exit(status: Any = None, /) -> NoReturn:
        try:
            original(status)
        except SystemExit:  # catching it makes the object
            raise

    for module in list(sys.modules.values()):  # sys itself, and those that have imported the name
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({name: exit for name, value in names.copy().items() if value is original})
