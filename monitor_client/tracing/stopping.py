"""How a request to stop ends a loop.

A user's own loop asks ``should_stop``. A library's loop gets the answer with each block of rows
that it sends. An exception in a callback would end only one device of several, and none on TPU.
Back in Python, ``stoppable`` raises ``Stopped``.
"""

import sys
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import notices, runtime
from monitor_client.lifecycle import active, notebooks
from monitor_client.lifecycle.exits import Stopped
from monitor_client.recording.recorder import Recorder
from monitor_client.recording.stop_on import call_position, ending_on, stack_of
from monitor_client.tracing import dispatch, jax_internals, staging
from monitor_client.tracing.via_callback import ask
from monitor_core import interrupts, settings
from monitor_core.protocol.messages import STOP
from monitor_core.protocol.records import STOPPED_ON_REQUEST, Array

_NO_QUESTION = np.zeros(1, np.int32)
_answers: dict[bool, jax.Array] = {}
_warn = notices.Once()
_stoppable_run: ContextVar[Recorder | None] = ContextVar("stoppable_run", default=None)


def should_stop() -> jax.Array:
    """A JAX boolean: whether someone has asked this run to stop, or its ``stop_on`` holds.

    They ask with the button on the run's page, or with ``jax-monitor stop RUN``. In compiled code
    each call costs a callback. A run whose loop has seen it true ends as ``stopped``, or as
    ``finished`` if it has converged.

    >>> import jax, monitor_client as mc
    >>> going = lambda i: (i < 100) & ~mc.should_stop()
    >>> int(jax.lax.while_loop(going, lambda i: i + 1, 0))
    100
    """
    with jax.transfer_guard("allow"):  # in eager code the answer goes to the device
        return _as_array(False) if settings.disabled() else _ask_to_stop(sys._getframe(1))


def _as_array(answer: bool) -> jax.Array:
    """Each is made once, since work on a device would wait behind every step that is under way."""
    if jax_internals.is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return jnp.asarray(answer)
    if answer not in _answers or _answers[answer].is_deleted():
        _answers[answer] = jax.device_put(np.bool_(answer))
    return _answers[answer]


def _ask_to_stop(caller: FrameType) -> jax.Array:
    active.prepare()
    axes, place = jax.sharding.get_abstract_mesh().manual_axes, call_position(caller)
    if not (axes or staging.is_staged()):
        return _as_array(_is_asked(place, caller))
    place = hash((place, stack_of(caller)))  # the same if the loop is traced again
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
        ending = STOPPED_ON_REQUEST if recorder.listen_for(STOP).stop else conditions.finding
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
        if interrupts.raised(error):
            raise
        _warn("fault", f"a request to stop cannot be checked: {error!r}")
        return False


@dataclass(frozen=True)
class _Asker:
    place: Hashable

    def compiled_at(self, scope: str) -> "_Asker":
        return _Asker((self.place, scope))

    def __call__(self, _: Array) -> Array:
        return np.array([_is_asked(self.place)], np.int32)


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
    """It takes Python out of the library's loop."""


def is_asked() -> bool:
    """For callbacks of code that runs under ``stoppable``. A fit that converges ends by itself."""
    return _is_asked()


def end_loop_if_stopped(loop_stopped: Callable[[], bool] | None = None) -> None:
    """For Python that runs under ``stoppable``. ``loop_stopped`` waits for the loop's answer."""
    if (recorder := _stoppable_run.get()) is None:
        return
    if loop_stopped and runtime.process_count() > 1:
        # One host is asked for all, and they must leave after the same step.
        if loop_stopped():
            recorder.cut_short(STOPPED_ON_REQUEST)
            raise _LoopEndedError
    elif recorder.is_stopped:
        raise _LoopEndedError


@contextmanager
def stoppable() -> Iterator[None]:
    """Turns the end of a loop into ``Stopped``. The block must wait for its results."""
    recorder = active.current()
    outer = _stoppable_run.set(recorder)
    try:
        yield
        end_loop_if_stopped()
    except _LoopEndedError:
        assert recorder
        dispatch.expect_steps()
        runtime.wait_for_rows()  # of the steps that Python had sent ahead
        reason = recorder.early_ending and recorder.early_ending.stop_reason
        message = reason or "The run was asked to stop."
        stopped = Stopped(f"{message} Its rows so far are at {recorder.url}")
        if recorder.scoped:
            recorder.flush()
        else:
            active.close_recorder(recorder, stopped)
        raise stopped from None
    finally:
        _stoppable_run.reset(outer)
        if recorder:
            recorder.stop_listening(STOP)
