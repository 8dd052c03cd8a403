"""This module alone knows what the control ``stop`` does to a loop.

A user's own loop asks ``should_stop``. A library's loop has a fixed length, so it is ended by an
exception from a callback, which ``heeded`` turns into ``Stopped``. A runtime may ignore that
exception, so a request that has been heard is raised again wherever the loop returns to Python.
"""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from monitor_client import notices, settings
from monitor_client.interrupts import handlers
from monitor_client.lifecycle import active, notebooks
from monitor_client.lifecycle.exits import Stopped
from monitor_client.protocol.controls import STOP
from monitor_client.protocol.records import STOPPED_ON_REQUEST, Array
from monitor_client.recording.feedback.conditions import ending_on
from monitor_client.recording.recorder import Recorder
from monitor_client.tracing.jaxpr import staging
from monitor_client.tracing.primitives.ask import ask

_NO_QUESTION = np.zeros(1, np.int32)
_warn = notices.Once()
_heeding: ContextVar[Recorder | None] = ContextVar("heeding", default=None)


def should_stop() -> jax.Array:
    """A JAX boolean: whether someone has asked this run to stop, or its ``stop_on`` holds.

    They ask with the button on the run's page, or with ``jax-monitor stop RUN``. Each call costs a
    callback. A run whose loop has seen it true ends as ``stopped``, or as ``finished`` if it has
    converged.

    >>> import jax, monitor_client as mc
    >>> going = lambda i: (i < 100) & ~mc.should_stop()
    >>> int(jax.lax.while_loop(going, lambda i: i + 1, 0))
    100
    """
    with jax.transfer_guard("allow"):  # in eager code the answer goes to the device
        return jnp.asarray(False) if settings.disabled() else _ask_to_stop()


def _ask_to_stop() -> jax.Array:
    active.prepare()
    if not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return ask(_answer if staging.is_staged() else _answer_now, 1, _NO_QUESTION)[0] != 0
    reply = ask(_Agreement().answer, 1, lax.axis_index(axes)[np.newaxis])[0]
    return (lax.pmax(reply, axes) if jax.process_count() > 1 else reply) != 0


def _is_asked(on_convergence: bool = True, from_python: bool = False) -> bool:
    """Called from inside the user's loop, so no fault of ours may escape it."""
    try:
        if (recorder := active.current()) is None:
            return False
        conditions = recorder.conditions
        ending = STOPPED_ON_REQUEST if recorder.heed(STOP).stop else conditions.finding
        if not ending and from_python and conditions.convergence:
            recorder.backlog.settle()  # Python may be ahead of the device, and in the next fit
        if not ending and on_convergence and (found := conditions.convergence):
            ending = ending_on(found)
        if not ending:
            return False
        if recorder.cut_short(ending) and not recorder.scoped:
            # Otherwise every later cell would stop at once.
            notebooks.after_this_cell(partial(active.close_recorder, recorder, None))
        return True
    except Exception as error:
        if handlers.raised(error):
            raise
        _warn("fault", f"a request to stop cannot be heard: {error!r}")
        return False


def _answer(_: Array) -> Array:
    return np.array([_is_asked()], np.int32)


def _answer_now(_: Array) -> Array:
    return np.array([_is_asked(from_python=True)], np.int32)


class _Agreement:
    """Has all devices hear of a request at the same call, so that none waits in a collective.

    A collective of our own would do the opposite harm, in loops whose lengths differ by device.
    """

    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()
        self._last_refused: int | None = None
        self._runs: object = None
        self._guard = threading.Lock()

    def answer(self, question: Array) -> Array:
        with self._guard:
            asked, device = _is_asked(), int(question[0])
            if active.opened() != self._runs:
                self._calls, self._last_refused, self._runs = Counter(), None, active.opened()
            if asked and self._last_refused is None:
                self._last_refused = max(self._calls.values(), default=0)
            self._calls[device] += 1
            heard = self._last_refused is not None and self._calls[device] > self._last_refused
            return np.array([heard], np.int32)


class _LoopEndedError(Exception):
    """An exception in a callback is the only way out of a loop that has a fixed length."""


def end_loop_if_asked() -> None:
    """For callbacks of code that runs under ``heeded``."""
    if not _is_asked(on_convergence=False):  # an exception would lose the draws
        return
    if jax.default_backend() != "tpu":
        raise _LoopEndedError
    # There the loop would run on all the same, with uninitialised memory for our answer.
    _warn(
        tuple(recorder.url for recorder in active.opened()),
        "the run was asked to stop, but a compiled loop on TPU cannot be interrupted. The fit "
        "stops when its loop next returns to Python, which may be at its end.",
    )


def end_loop_if_heard() -> None:
    """For Python that runs under ``heeded``, after a callback that may have heard a request."""
    if (recorder := _heeding.get()) and recorder.is_stopped:
        raise _LoopEndedError


def _end_loop(_: Array) -> Array:
    end_loop_if_asked()
    return _NO_QUESTION


def poll() -> None:
    """Traces a call of ``end_loop_if_asked``."""
    ask(_end_loop, 1, _NO_QUESTION)


@contextmanager
def heeded() -> Iterator[None]:
    """Turns the end of a loop into ``Stopped``. The block must ``wait_for`` its results."""
    log = logging.getLogger(io_callback.__module__)  # it reports each exception in a callback

    def is_news(entry: logging.LogRecord) -> bool:
        return not (entry.exc_info and entry.exc_info[0] is _LoopEndedError)

    log.addFilter(is_news)
    recorder = active.current()
    outer = _heeding.set(recorder)
    try:
        yield
        end_loop_if_heard()
    except Exception as error:
        if recorder is None or _LoopEndedError.__name__ not in f"{error!r}":
            raise
        _forget_failures()
        reason = recorder.early_ending and recorder.early_ending.stop_reason
        said = reason or "The run was asked to stop."
        stopped = Stopped(f"{said} Its rows so far are at {recorder.url}")
        if recorder.scoped:
            recorder.flush()
        else:
            active.close_recorder(recorder, stopped)
        raise stopped from None
    finally:
        _heeding.reset(outer)
        log.removeFilter(is_news)
        if recorder:
            recorder.ignore(STOP)


def wait_for(results: Any) -> None:
    """Waits for every device, even once one has failed."""
    for leaf in jax.tree.leaves(results):
        for shard in leaf.addressable_shards if isinstance(leaf, jax.Array) else ():
            with handlers.suppress(Exception):
                shard.data.block_until_ready()
    jax.block_until_ready(results)


def _forget_failures() -> None:
    """``effects_barrier`` would raise for each device's last callback, until it makes another."""
    for device in jax.local_devices():
        _harmless(jax.device_put(0, device))


_harmless = jax.jit(lambda x: jax.debug.callback(lambda _: None, x))
