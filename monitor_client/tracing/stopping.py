"""This module alone knows what the control ``stop`` does to a loop.

A user's own loop asks ``should_stop``. A library's loop has a fixed length, so it is ended by an
exception from a callback, which ``heeded`` turns into ``Stopped``. A runtime may ignore that
exception, so a request that has been heard is raised again wherever the loop returns to Python.
"""

import logging
import sys
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType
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
from monitor_client.recording.feedback import stacks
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
        return jnp.asarray(False) if settings.disabled() else _ask_to_stop(sys._getframe(1))


def _ask_to_stop(caller: FrameType) -> jax.Array:
    active.prepare()
    axes, place = jax.sharding.get_abstract_mesh().manual_axes, stacks.position(caller)
    if not (axes or staging.is_staged()):
        return ask(_Asker(place, caller), 1, _NO_QUESTION)[0] != 0
    place = hash((place, stacks.of(caller)))  # the same if the loop is traced again
    if not axes:
        return ask(_Asker(place), 1, _NO_QUESTION)[0] != 0
    reply = ask(_Agreement(place), 1, lax.axis_index(axes)[np.newaxis])[0]
    return (lax.pmax(reply, axes) if jax.process_count() > 1 else reply) != 0


def _is_asked(place: Hashable = None, frame: FrameType | None = None) -> bool:
    """Called from inside the user's loop, so no fault of ours may escape it.

    Convergence counts only for the ``place`` of a ``should_stop``. ``frame`` is for Python's.
    """
    try:
        if (recorder := active.current()) is None:
            return False
        conditions = recorder.conditions
        ending = STOPPED_ON_REQUEST if recorder.heed(STOP).stop else conditions.finding
        if not ending and frame and conditions.convergence:
            recorder.backlog.settle()  # Python may be ahead of the device, and in the next fit
        if not ending and place is not None:
            found = conditions.convergence_for(place, frame)
            ending = ending_on(found) if found else None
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


@dataclass(frozen=True)
class _Asker:
    place: Hashable
    frame: FrameType | None = None

    def compiled_at(self, scope: str) -> "_Asker":
        return _Asker((self.place, scope))

    def __call__(self, _: Array) -> Array:
        return np.array([_is_asked(self.place, self.frame)], np.int32)


class _Agreement:
    """Gives all devices the same answer at the same call, so that none waits in a collective.

    A collective of our own would do the opposite harm, in loops whose lengths differ by device.
    """

    def __init__(self, place: Hashable) -> None:
        self._place = place
        self._calls: Counter[int] = Counter()
        self._changes: list[int] = []
        """The calls at which the answer changed. It begins as no."""
        self._runs: object = None
        self._guard = threading.Lock()

    def compiled_at(self, scope: str) -> "_Agreement":
        return _Agreement((self._place, scope))

    def __call__(self, question: Array) -> Array:
        with self._guard:
            if active.opened() != self._runs:
                self._calls, self._changes, self._runs = Counter(), [], active.opened()
            call = self._calls[device := int(question[0])]
            is_first = call == max(self._calls.values(), default=0)
            if is_first and _is_asked(self._place) != len(self._changes) % 2:
                self._changes.append(call)
            self._calls[device] += 1
            return np.array([bisect_right(self._changes, call) % 2], np.int32)


class _LoopEndedError(Exception):
    """An exception in a callback is the only way out of a loop that has a fixed length."""


def end_loop_if_asked() -> None:
    """For callbacks of code that runs under ``heeded``."""
    if not _is_asked():  # not on convergence, since an exception would lose the draws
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
