"""Closes a process's runs however it ends: normally, by an error, by Ctrl-C or by SIGTERM."""

import atexit
import ctypes
import faulthandler
import logging
import math
import multiprocessing
import multiprocessing.util
import os
import platform
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import Any, Literal

from monitor_client import notices, runtime
from monitor_client.lifecycle import system_exit
from monitor_core import interrupts, masking
from monitor_core.protocol import limits
from monitor_core.protocol.records import INTERRUPTED, PRUNED, STOPPED_ON_REQUEST, Ending

_CONTEXT_BYTES = 16 * limits.KIB  # more than a ucontext_t takes on any machine
_STACK_BYTES = 64 * limits.KIB
_ERROR_CHARS = 8_000
_INTERRUPTED_SECONDS = 2.0
_GRACE_SECONDS = 1.0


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
    """Ends the process on SIGTERM while native code holds the GIL, as numba's does.

    A thread that runs no Python waits for the signal, and ends the process if Python does not. We
    ship no compiled code, so that thread runs a list of calls to the C library, which
    ``makecontext`` chains. It needs glibc, as JAX's wheels for Linux do.

    Make it on the main thread, once SIGTERM has our handler. A later handler disarms it.
    """

    def __init__(self) -> None:
        """Raises OSError where it cannot work."""
        if platform.libc_ver()[0] != "glibc":
            raise OSError("the watchdog needs glibc")
        self._libc = libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self._pipe = _endless_pipe()
        extra_seconds = self._allocate(2 * ctypes.sizeof(ctypes.c_long))  # a timespec
        self._extra_seconds = ctypes.c_long.from_address(extra_seconds)
        self._start(
            (libc.read, self._pipe, self._allocate(1), 1),
            (libc.sleep, limits.SIGTERM_SECONDS),
            (libc.nanosleep, extra_seconds, 0),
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
        """Says that Python has received the signal, and needs this much longer."""
        self._extra_seconds.value = seconds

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


class Stopped(Exception):  # noqa: N818 - it was asked for, so it is no error
    """Raised by a monitored fit when its run is asked to stop. The rows so far are kept.

    The request comes from the page, from ``jax-monitor stop``, or from a finding in ``stop_on``.
    A loop of your own may raise it too, to end its run as ``stopped``:

    >>> import contextlib, monitor_client as mc
    >>> with contextlib.suppress(mc.Stopped), mc.run() as run:
    ...     loss = mc.snapshot("loss", 0.5, step=0)
    ...     raise mc.Stopped
    >>> mc.open_run(run.url).attrs["status"]
    'stopped'
    """


@dataclass(frozen=True)
class Exit:
    ending: Ending
    cause: Literal["end", "interrupt", "terminate"]
    deadline: float = math.inf

    def on_late_row(self, warn: notices.Once) -> None:
        """Called inside a loop that is still running although the process is ending."""
        if self.cause == "terminate":
            time.sleep(2 * limits.STALL_SECONDS)  # without us it would be dead already
        elif self.cause == "interrupt":
            # At exit JAX waits for every loop with a callback, however long it has to run.
            logging.getLogger("jax").setLevel(logging.CRITICAL)
            sys.unraisablehook = _ignore_interrupts  # the user has seen the traceback once
            raise KeyboardInterrupt
        else:
            warn("late", "rows that come after the process has closed its runs are not recorded.")


def _ignore_interrupts(unraisable: "sys.UnraisableHookArgs") -> None:
    if ending_for(unraisable.exc_value).status != "stopped":
        sys.__unraisablehook__(unraisable)


def _exit_if_meant(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """JAX wraps the ``sys.exit`` of a signal handler that ran inside one of our callbacks."""
    if isinstance(itself := interrupts.unwrap(error), SystemExit) and itself is not error:
        raise itself
    report(kind, error, trace)


def ending_for(error: BaseException | None) -> Ending:
    if error is None:
        return Ending(status="finished")
    if isinstance(error, Stopped):
        return STOPPED_ON_REQUEST
    if isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ())):
        return PRUNED
    itself, by_signal = interrupts.unwrap(error), interrupts.raised(error)
    if isinstance(itself, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(itself, SystemExit) and by_signal:
        return Ending(status="stopped", error="Ended by the program's signal handler")
    if isinstance(error, SystemExit) and _is_success(error.code):
        return Ending(status="finished")
    text = masking.traceback("".join(traceback.format_exception(error)))
    return Ending(status="stopped" if by_signal else "failed", error=text[-_ERROR_CHARS:])


def _is_success(code: object) -> bool:
    return code is None or (isinstance(code, int) and code == 0)


class _Interruption:
    """A loop that was dispatched before a signal runs on behind it. For a moment, its rows do not
    open a run of their own, and the process does not wait for it to end."""

    def __init__(self) -> None:
        self._until = -math.inf

    def note(self) -> None:
        self._until = time.monotonic() + _INTERRUPTED_SECONDS

    def forget(self) -> None:
        self._until = -math.inf

    @property
    def recent(self) -> bool:
        return time.monotonic() < self._until


interruption = _Interruption()


class _Hooks:
    def __init__(self, close: Callable[[Exit], None]) -> None:
        self.pid = os.getpid()
        self.close = close
        self.tried_sigterm = False
        self.wakeup: tuple[socket.socket, socket.socket] | None = None
        self.watchdog: Watchdog | None = None
        self.terminating = threading.Event()
        self.exited: Ending | None = None
        """What a ``SystemExit`` that has ended the program means for its runs."""
        system_exit.watch(self._on_system_exit)
        sys.excepthook = partial(_exit_if_meant, sys.excepthook)
        atexit.register(self.at_exit)
        if multiprocessing.parent_process():  # a forked worker skips atexit
            multiprocessing.util.Finalize(None, self.at_exit, exitpriority=0)

    def _on_system_exit(self, error: SystemExit) -> None:
        self.exited = ending_for(error)

    def at_exit(self) -> None:
        if self.pid != os.getpid():
            return
        if self.terminating.is_set():
            time.sleep(2 * limits.STALL_SECONDS)
        # At a prompt, the last error is just the last typing mistake.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        exited = None if uncaught else self.exited  # an excepthook may have exited
        ending = exited or ending_for(uncaught or sys.exception() or system_exit.of_worker())
        interrupted = interruption.recent or ending.status == "stopped"
        try:
            (runtime.wait_briefly if interrupted else runtime.wait_for_rows)()
        except BaseException as interrupt:
            ending, interrupted = ending_for(interrupt), True
        exit = Exit(ending, "interrupt" if interrupted else "end")
        try:
            self.close(exit)
        except BaseException as interrupt:
            if not interrupts.raised(interrupt) and not isinstance(interrupt, KeyboardInterrupt):
                raise
            # The process is ending anyway. The rows must reach the spool, but not the server.
            self.close(replace(exit, deadline=time.monotonic() + _GRACE_SECONDS))
        if threading.current_thread() is threading.main_thread():
            self.leave_sigterm()  # soon no Python will run that could act on it

    def catch_sigterm(self) -> None:
        """Unless the program handles SIGTERM itself, saves the runs and then dies of it as usual.

        A Python handler alone would not do: it cannot run while the main thread is inside XLA.
        The wake-up descriptor is written to at once, and a thread of ours listens on it.
        If that thread cannot get the GIL, the watchdog ends the process.
        """
        self.tried_sigterm = True
        if os.name != "posix" or _c_handler(signal.SIGTERM):
            return
        listener, notifier = socket.socketpair()
        notifier.setblocking(False)
        if (taken := signal.set_wakeup_fd(notifier.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
        self.wakeup = listener, notifier
        signal.signal(signal.SIGTERM, self._on_sigterm)
        with interrupts.suppress(OSError):
            self.watchdog = Watchdog()
        threading.Thread(target=self._listen, name="jax-monitor signals", daemon=True).start()

    def leave_sigterm(self) -> None:
        if self.wakeup is None:
            return
        if (taken := signal.set_wakeup_fd(-1)) != self.wakeup[1].fileno():
            signal.set_wakeup_fd(taken)
        if self.watchdog:
            latest = _c_handler(signal.SIGTERM)
            self.watchdog.disarm()
            _set_c_handler(signal.SIGTERM, latest)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, number: int, frame: object) -> None:
        # Also reached from a later handler that calls the one it replaced. That handler decides
        # whether the process ends, as it would have with no handler before it.
        if self.wakeup and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            self.terminating.set()
            self.wakeup[1].send(bytes([signal.SIGTERM]))

    def _listen(self) -> None:
        assert self.wakeup
        while True:
            numbers = self.wakeup[0].recv(64)
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                break
        self.terminating.set()
        if self.watchdog:
            self.watchdog.grant(math.ceil(limits.STALL_SECONDS))
        try:
            ending = Ending(status="stopped", error="Terminated by SIGTERM")
            self.close(Exit(ending, "terminate", time.monotonic() + limits.STALL_SECONDS))
        finally:
            _set_c_handler(signal.SIGTERM, None)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
            os._exit(128 + signal.SIGTERM)  # a container's first process ignores the signal


def _c_handler(number: int) -> int | None:
    """None for the default action. Unlike signal.getsignal, it sees what XLA has installed."""
    getsig = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    handler: int | None = getsig(number)
    return handler


def _set_c_handler(number: int, handler: int | None) -> None:
    """Unlike signal.signal, it works on any thread."""
    ctypes.pythonapi.PyOS_setsig(number, ctypes.c_void_p(handler))


_hooks: _Hooks | None = None


def register(close: Callable[[Exit], None]) -> None:
    """Has ``close`` called when this process ends. Cheap to repeat."""
    global _hooks
    if _hooks is None:
        _hooks = _Hooks(close)
    if not _hooks.tried_sigterm and threading.current_thread() is threading.main_thread():
        _hooks.catch_sigterm()


def _block_sigterm() -> None:
    _masks.before_fork = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _unblock_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before_fork)


def _disown_hooks() -> None:
    """Otherwise a SIGTERM to the child would wake the parent."""
    global _hooks
    try:
        if _hooks:
            _hooks.leave_sigterm()
    finally:
        _hooks = None
        interruption.forget()
        _unblock_sigterm()


_masks = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_disown_hooks
    )
