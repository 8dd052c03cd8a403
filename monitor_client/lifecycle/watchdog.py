"""Native code that holds the GIL, as numba's does, keeps Python from acting on SIGTERM.

So a thread that runs no Python waits for the signal, and ends the process if Python does not. We
ship no compiled code, so that thread runs a list of calls to the C library, which ``makecontext``
chains. It needs glibc, as JAX's wheels for Linux do.
"""

import ctypes
import faulthandler
import os
import platform
import signal
from collections.abc import Sequence
from typing import Any

from monitor_core.protocol import limits

_CONTEXT_BYTES = 16 * limits.KIB  # more than a ucontext_t takes on any machine
_STACK_BYTES = 64 * limits.KIB


class _Context(ctypes.Structure):
    """How ``ucontext_t`` begins."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_size", ctypes.c_size_t),
    )


class Watchdog:
    """Make it on the main thread, once SIGTERM has our handler. A later handler disarms it."""

    def __init__(self) -> None:
        """Raises OSError where it cannot work."""
        if platform.libc_ver()[0] != "glibc":
            raise OSError("the watchdog needs glibc")
        self._libc = libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self._pipe = _endless_pipe()
        reprieve = self._allocate(2 * ctypes.sizeof(ctypes.c_long))  # a timespec
        self._reprieve = ctypes.c_long.from_address(reprieve)
        self._start(
            (libc.read, self._pipe, self._allocate(1), 1),
            (libc.sleep, limits.SIGTERM_SECONDS),
            (libc.nanosleep, reprieve, 0),
            (libc.signal, signal.SIGTERM, signal.SIG_DFL),
            (libc.kill, os.getpid(), signal.SIGTERM),
            (libc.sleep, 1),
            (libc._exit, 128 + signal.SIGTERM),  # a container's first process ignores the signal
        )
        # Its handler writes to the pipe without the GIL, and then calls ours. The wake-up
        # descriptor would not do: that also tells of other signals, and of the program's handlers.
        faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False, chain=True)
        signal.siginterrupt(signal.SIGTERM, True)  # as it is for any Python handler

    def grant(self, seconds: int) -> None:
        """Says that Python has heard the signal, and needs this much longer."""
        self._reprieve.value = seconds

    def disarm(self) -> None:
        """Leaves SIGTERM with the handler that it had when the watchdog was made."""
        faulthandler.unregister(signal.SIGTERM)

    def _allocate(self, size: int) -> int:
        """Never freed, since the thread outlives the interpreter."""
        if not (address := self._libc.calloc(ctypes.c_size_t(1), ctypes.c_size_t(size))):
            raise OSError("the watchdog has no memory")
        return int(address)

    def _start(self, *calls: Sequence[Any]) -> None:
        libc, following = self._libc, None
        # Each context keeps this mask, so that no signal cuts its call short.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            for function, *arguments in reversed(calls):
                context = _Context.from_address(self._allocate(_CONTEXT_BYTES))
                if libc.getcontext(ctypes.byref(context)):
                    raise OSError("the watchdog has no context")
                context.link, following = following, ctypes.addressof(context)
                context.stack, context.stack_size = self._allocate(_STACK_BYTES), _STACK_BYTES
                words = map(ctypes.c_long, arguments)
                libc.makecontext(ctypes.byref(context), function, len(arguments), *words)
            thread, first = ctypes.c_ulong(), ctypes.c_void_p(following)
            if libc.pthread_create(ctypes.byref(thread), None, libc.setcontext, first):
                raise OSError("the watchdog has no thread")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _endless_pipe() -> int:
    """One descriptor for both ends, so that a read waits on even if the program closes it."""
    ends = os.pipe()
    try:
        return os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR)
    finally:
        for end in ends:
            os.close(end)
