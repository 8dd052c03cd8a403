"""Every integration is written on ``Monitor``, which starts a fit, records and reports progress.

An integration's ``monitor()`` always takes the same four steps:

1. It makes a ``Monitor.of`` its arguments, and checks the library's object.
2. If monitoring is disabled, it gives that object back, unless its state must keep one form.
3. It wraps the library's step, and leaves the results as they are.
4. The wrapped step calls a ``_record`` function, which says what goes in which series.

A fit begins by itself with a new ``Monitor``, and at each step 0. Call ``start_fit`` where neither
shows it. If the library owns the loop, run that inside ``running``, so that it can be stopped.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import labels, runtime
from monitor_client.lifecycle import active
from monitor_client.recording.packed import CallSite, MonitorTag
from monitor_client.tracing import (
    arguments,
    calls,
    describing,
    emit,
    jax_internals,
    packing,
    staging,
    stopping,
    via_loop_buffer,
)
from monitor_client.tracing.bundles import Bundle, Gate
from monitor_client.tracing.row_buffer import BufferState, Pace
from monitor_client.tracing.via_callback import ask
from monitor_core import names
from monitor_core.interrupts import suppress
from monitor_core.protocol.records import Array, Description, Model

CarriedBuffer: TypeAlias = BufferState | None
"""What a library's loop carries for ``Monitor.iteration``. With None, it cannot be stopped."""

_Kept = TypeVar("_Kept")

_serials = itertools.count()
_kept: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Monitor:
    """What one call of ``monitor()`` records with. It is static, so JAX can key code by it."""

    every: int
    """The user's thinning, for the integration to apply to its larger series."""
    prefix: str
    tag: MonitorTag
    """Goes with each row, and tells the recorder whose it is and how to number it."""

    @classmethod
    def of(
        cls, every: object, name: object, *, call: str = "monitor", all_chains: bool = True
    ) -> Self:
        """An error names ``call``, the function that the user called.

        ``all_chains`` is False if the user names the chains, and others may share their fit.
        """
        for recorder in active.opened():  # its loop may ask should_stop before its first row
            recorder.conditions.begin_fit()
        tag = MonitorTag(next(_serials), all_chains)
        thinning = _checked_every(call, every)
        return cls(thinning, "" if name is None else f"{names.check(call, name)}/", tag)

    def start_fit(self, series: Iterable[str], chain: Any = None, state: Any = None) -> Any:
        """The next rows of ``series`` are of a fresh fit, for ``chain`` or else for all chains.

        Traced code must go on from the returned ``state``, which is ready once the host knows.
        """
        active.prepare()
        named = [self.prefix + each for each in series]
        if calls.is_traced((state, chain)):
            return _restart_from_device(named, chain, state)
        _restart(named, None if chain is None else np.ravel(chain).tolist(), wait=True)
        return state

    def of_this_run(self, kind: Callable[[], _Kept]) -> _Kept:
        """One object for each name and run, which outlives a monitor, such as a count of draws."""
        active.prepare()
        if (recorder := active.current()) is None:
            return kind()
        return _kept.setdefault(recorder, {}).setdefault((self.prefix, kind), kind())  # type: ignore[no-any-return]

    def record(
        self,
        series: str,
        value: Any,
        step: Any = None,
        *,
        every: Any = 1,
        when: Any = True,
        chain: Any = None,
    ) -> None:
        """As ``snapshot``."""
        name = self.prefix + series
        calls.record(self.tag, name, value, step, every=every, when=when, chain=chain)

    def record_together(
        self, trees: Mapping[str, Any], step: Any, when: Any, provisional: Any, gate: Gate
    ) -> None:
        """A row of each series, for the cost of one. For staged code, and rows of a few MiB.

        Where ``provisional`` holds as well as ``when``, ``gate`` decides on the host.
        """
        sites, leaves = [], [jnp.asarray(provisional, np.int32)]
        for series, tree in trees.items():
            name = arguments.name("snapshot", self.prefix + series)
            slots, own = packing.flatten(f"snapshot({name!r})", tree, None)
            described = active.traced_description(name)
            sites.append(CallSite("rows", name, slots, tag=self.tag, traced_description=described))
            leaves += own
        active.prepare()
        emit.emit(Bundle.of(sites, gate), jnp.asarray(step), None, when, leaves, stack=False)

    def label(
        self, series: str, dims: Mapping[str, Any], coords: Mapping[str, Any], **facts: Any
    ) -> None:
        """Gives ``series`` the labels of this fit's model, and the other fields of ``Model``."""
        model = Model(**dict(labels.of_model(dims, coords)), **facts)
        describing.store(self.prefix + series, Description(implied=model))

    def progress(
        self,
        bar: str,
        step: Any,
        total: Any,
        *,
        when: Any = np.True_,
        also: Any = None,
        chain: Any = None,
        chains: int | None = None,
    ) -> None:
        """As ``progress``. A step where ``also`` holds is reported even if no report is due."""
        name = self.prefix + bar
        calls.report(self.tag, name, step, total, when=when, also=also, chain=chain, turns=chains)

    @contextmanager
    def running(self, inputs: Any, *, has_bar: bool) -> Iterator[Self]:
        """Goes around a library's own loop, and raises ``Stopped`` if a request ends that.

        It gives the monitor for that loop, whose step must record through ``iteration``. The block
        must end with ``wait_for``. ``has_bar`` says whether the library draws a bar of its own.
        """
        active.prepare()
        now = not (calls.is_traced(inputs) or staging.is_staged())
        with stopping.stoppable() if now else nullcontext():
            yield replace(self, tag=self.tag._replace(stoppable=now, has_bar=has_bar))

    @property
    def has_a_run(self) -> bool:
        """Whether one is open. If not, a row would open one."""
        return bool(active.opened())

    @property
    def stoppable(self) -> bool:
        """Whether its loop runs now, inside ``running``, and not under ``jit`` or ``vmap``."""
        return self.tag.stoppable

    def with_our_bar(self) -> Self:
        return replace(self, tag=self.tag._replace(has_bar=False))

    def without_our_bar(self) -> Self:
        """Its bars show on the page, and leave the terminal to the library's own."""
        return replace(self, tag=self.tag._replace(has_bar=True))

    def overwriting(self) -> Self:
        """Its step 0 begins no fit: a row only takes the place of the last one with its step."""
        return replace(self, tag=self.tag._replace(overwrites=True))

    def completed_by(self, complete: Callable[[Array, dict[str, Array]], None]) -> Self:
        """Its rows without a step go through ``complete`` on the host, which may change them."""
        return replace(self, tag=self.tag._replace(complete=complete))

    def new_buffer(self, buffered: bool = True) -> CarriedBuffer:
        """One that is not ``buffered`` is smaller, and will do for a compiled loop."""
        return via_loop_buffer.start_carried(buffered) if self.stoppable else None

    def iteration(
        self,
        buffer: CarriedBuffer,
        record: Callable[[], None],
        last: Any,
        limit: Callable[[int], int] | None = None,
    ) -> CarriedBuffer:
        """Calls ``record``, whose rows leave in blocks. Gives the buffer to carry on.

        ``record`` makes the same calls each time. ``last`` holds in the loop's last iteration. A
        request to stop ends a compiled loop after a block, and so does ``limit``: see ``Pace``.
        A loop in Python ends in ``between_iterations``.
        """
        if buffer is not None and buffer.tracks and not jax_internals.is_in_loop():
            return via_loop_buffer.record_carried(buffer, record, last)
        record()
        via_loop_buffer.pace(Pace(self.stoppable, limit))
        return None if buffer is None else via_loop_buffer.ended(buffer, last)

    def note_interrupt(self, interrupted: bool) -> None:
        """Says whether Ctrl-C has ended the library's loop, for a library that may catch it."""
        if active.opened() and (recorder := active.current()):
            recorder.interrupted = interrupted

    def between_iterations(self, buffer: CarriedBuffer) -> None:
        """Call it where the library's loop returns to Python. A request to stop leaves it there."""
        if buffer is None or not isinstance(buffer.allowed, jax.Array):
            return
        if not jax_internals.is_tracing():
            stopping.end_loop_if_stopped(lambda: via_loop_buffer.is_stopped(buffer).any().item())

    def wait_for(self, results: Any) -> None:
        """JAX runs the loop in the background, and it may yet get a request to stop."""
        if self.stoppable:
            jax.block_until_ready(results)


def _checked_every(call: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{call}(): every is {value!r}, but must be an int, such as every=10.")
    if value < 1:
        raise ValueError(
            f"{call}(): every is {value}, but must be at least 1. To record nothing, set "
            "JAX_MONITOR_DISABLED=1."
        )
    return int(value)


def checked_chain(call: str, value: Any) -> Any:
    return None if value is None else arguments.chain(call, value)


def checked_names(argument: str, value: object) -> tuple[str, ...]:
    """One string, or several."""
    items = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not items or not all(isinstance(item, str) for item in items):
        raise TypeError(f"monitor(): {argument} is {value!r}. Pass a list of one or more names.")
    return tuple(dict.fromkeys(map(str, items)))


def aside(tree: Any, due: jax.Array) -> Any:
    """``tree`` where ``due`` holds, as a copy that XLA computes apart from the original.

    A value that goes straight to a callback must be stored, which changes how XLA fuses the
    user's operations on it, and so their last bit. For a ``select`` it repeats the work instead.
    """
    copy = lambda x: jnp.where(due, x, jnp.zeros_like(x)) if _is_inexact_tracer(x) else x
    return jax.tree.map(copy, tree)


def _is_inexact_tracer(x: Any) -> bool:
    return arguments.is_tracer(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def _restart(series: list[str], chains: Sequence[int] | None, wait: bool) -> None:
    """In a callback, it must not ``wait`` for the rows that are on their way."""
    if wait:
        runtime.wait_for_rows()
    with suppress(Exception):  # a run that cannot be opened is reported with its first row
        if recorder := active.current():
            recorder.begin_fit()
            for name in series:
                recorder.fits.restart(name, chains)


def _restart_from_device(series: list[str], chain: Any, state: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    devices = min(np.prod([mesh.shape[a] for a in mesh.manual_axes]), jax.local_device_count())
    arrivals, guard = itertools.count(), threading.Lock()
    wait = not staging.is_staged()

    def answer(chains: Array) -> Array:
        with guard:
            if chain is not None:
                _restart(series, chains.tolist(), wait)
            elif next(arrivals) % devices == 0:  # once for all the devices
                _restart(series, None, wait)
        return np.ones(1, np.int32)

    known = ask(answer, 1, jnp.ravel(0 if chain is None else chain))[0] != 0
    return state if wait else aside(state, known)
