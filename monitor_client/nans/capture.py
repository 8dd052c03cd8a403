"""Brings the inputs of a call that failed to the host, stores them, and starts their replay.

What comes from the device is one packed line: the call's inputs, then the traced values that the
step closes over, its scalar outputs, and last a flag for each output that failed. Only the inputs
are stored.

A call that is too large for a row sends only its tiny inputs, such as its step. It is not replayed,
and its flags name the outputs that failed.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from monitor_client import notices
from monitor_client.lifecycle import active
from monitor_client.nans import dataflow, explanation, replay
from monitor_client.nans.dataflow import InputPlus, is_index
from monitor_client.nans.invocation import Invocation, Staged
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.recording.recorder import Recorder
from monitor_client.tracing import dispatch, emit, finiteness, jax_internals, packing
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.jax_internals import Code, Values
from monitor_client.tracing.lanes import by_flag, guards
from monitor_client.tracing.via_callback import Target
from monitor_core import interrupts
from monitor_core.protocol import limits
from monitor_core.protocol.records import MOST_RESULTS, Array, Cause

_TINY = 16  # elements

_warn = notices.Once()


# Which failed calls are kept


class Quota(NamedTuple):
    """Decides which failed calls are kept. Once a loop has blown up, all later ones fail.

    In each run, a step function gets one call for each of its first few chains, however often it is
    wrapped under one name. A function that is defined again, as in a notebook, starts afresh,
    unless it only goes on from a step that had failed.
    """

    series: str
    function: Any

    @classmethod
    def of(cls, series: str, fn: Any) -> Self:
        while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
            fn = inner
        return cls(series, getattr(fn, "__func__", fn) if hasattr(fn, "__code__") else type(fn))

    def is_open(self, chain: int) -> bool:
        if (used := _used()) is None:
            return False
        chains = used.chains.get(self, ())
        room = sum(map(len, used.chains.values())) < limits.CAUSES
        return room and chain not in chains and len(chains) < limits.CAUSES_OF_A_STEP

    def claim(self, chain: int) -> bool:
        if (used := _used()) and self.is_open(chain):
            used.chains.setdefault(self, set()).add(chain)
            return True
        return False

    def goes_on(self, chain: int, step: int | None) -> bool:
        """Whether a call that was claimed only follows one that was kept under this name."""
        if step is None or (used := _used()) is None:
            return False
        if step > used.steps.get((self.series, chain), step):
            return True
        used.steps[self.series, chain] = step
        return False

    def count_call(self) -> int:
        """How many calls from Python the run has had before this one."""
        if (used := _used()) is None:
            return 0
        key = self.series, getattr(self.function, "__code__", self.function)
        used.calls[key] += 1
        return used.calls[key] - 1


@dataclass
class _Used:
    """What one run has used up of its quotas."""

    chains: dict[Quota, set[int]] = field(default_factory=dict)
    steps: dict[tuple[str, int], int] = field(default_factory=dict)
    calls: Counter[object] = field(default_factory=Counter)


_runs: WeakKeyDictionary[Recorder, _Used] = WeakKeyDictionary()


def _used() -> _Used | None:
    # A run that cannot be opened is reported with its first row.
    with interrupts.suppress(Exception):
        if recorder := active.current():
            return _runs.setdefault(recorder, _Used())
    return None


# The host's side


class _Source(NamedTuple):
    """Where the replay gets one input of the jaxpr: from a slot of the line, or as it is known."""

    slot: int | None
    make: Callable[[Any], Any]
    """The input, from what the slot holds."""


@dataclass(frozen=True)
class _Replayable:
    code: Code
    sources: list[_Source]
    outputs: list[str]
    tested: dict[int, list[int]]
    """As in ``Staged``. Each of these outputs has a flag."""
    x64: bool


class _TooLarge(NamedTuple):
    nbytes: int
    outputs: list[str]
    """The name of each that has a flag, if they are known."""


@dataclass(frozen=True, eq=False)
class Capture:
    """Stores the line of a call that failed, and has the call replayed on another thread."""

    quota: Quota
    site: CallSite
    stored: int
    """How many of the site's slots are inputs."""
    step: InputPlus | None
    """How to work out the call's step. Its source is a slot."""
    step_is_a_guess: bool
    results: int
    """How many slots before the last are scalar outputs."""
    program: _Replayable | _TooLarge | None

    def take(self, lines: Array) -> None:
        """Called from inside the user's loop, so no fault of ours may escape it."""
        try:
            self._take(lines.copy())
        except Exception as error:
            if interrupts.raised(error):
                raise
            _warn("fault", f"the inputs for {self.site.name!r} could not be kept: {error!r}")

    def _take(self, lines: Array) -> None:
        _, chains, _, *columns = packed.unpack(self.site, lines, np.zeros(1), 0).columns
        values, step = [column[0] for column in columns], None
        if self.step:
            source, plus = self.step
            step = plus + (0 if source is None else int(values[source]))
        if self.quota.goes_on(chain := int(chains[0]), step):
            return
        site = replace(self.site, slots=self.site.slots[: self.stored])
        row = lines[:, : site.words].copy()
        packed.steps(row)[:] = step or 0
        active.deliver(site, row)
        if recorder := active.current():
            results = map(float, values[-1 - self.results : -1])
            cause = Cause(
                series=site.name,
                chain=chain,
                step=None if self.step_is_a_guess else step,
                guess=step if self.step_is_a_guess else None,
                results=tuple(x if math.isfinite(x) else None for x in results),
                time=time.time(),
            )
            recorder.replays.begin(
                explanation.pending(cause), partial(self._explain, values, cause)
            )

    def _explain(self, values: Values, cause: Cause, abandoned: Event) -> Cause:
        if (program := self.program) is None:
            return explanation.untraceable(cause)
        if isinstance(program, _TooLarge):
            failed = list(itertools.compress(program.outputs, values[-1]))
            return explanation.too_large(cause, failed, program.nbytes)
        flags = zip(program.tested.items(), values[-1], strict=True)
        suspects = {at: passed for (at, passed), failed in flags if failed}
        output = program.outputs[next(iter(suspects))]
        names = [
            None if slot is None else self.site.slots[slot].path for slot, _ in program.sources
        ]
        try:
            with replay.on_the_host(program.x64):
                inputs = [make(None if at is None else values[at]) for at, make in program.sources]
                found = replay.follow(program.code, inputs, suspects, abandoned)
                if found is None:
                    return explanation.stayed_finite(cause, output)
                return explanation.explain(cause, found, names, program.outputs[found.output])
        except Exception as error:
            return explanation.cut_short(cause, output, error)


def excess(leaves: Sequence[Any]) -> int:
    """The bytes that these would take in a row, if that is more than it may have. Otherwise 0."""
    arrays = (x for x in leaves if isinstance(getattr(x, "dtype", None), np.dtype))
    nbytes = sum(packed.Slot("", x.shape, x.dtype, "").stored_bytes for x in arrays)
    return nbytes if nbytes > limits.ROW_BYTES - limits.MIB else 0  # flags and results need room


def is_tiny(leaf: Any) -> bool:
    return bool(np.size(leaf) <= _TINY)


def prepare(
    quota: Quota,
    call: Invocation,
    staged: Staged | None,
    flags: Any,
    outputs: Values,
    number: int | None,
) -> tuple[Capture, Values]:
    """What handles this call on the host if it fails, and the values that the device must send.

    ``staged`` is None if the call cannot be traced. ``number`` counts the calls from Python, and is
    None for a traced one.
    """
    label = f"trace_nans({quota.series.rpartition('/')[0]!r})"
    constants = jax_internals.constants(staged.code) if staged else []
    closed_over = list(filter(is_tracer, constants))
    kept = call.kept
    if nbytes := excess([*(call.leaves[at] for at in kept), *closed_over]):
        kept, closed_over = [at for at in kept if is_tiny(call.leaves[at])], []
    slots, operands = packing.flatten(label, call.inputs(kept), None)
    slot_of = {at: slot for slot, at in enumerate(kept)}
    integers = {
        slot: slots[slot].path
        for at, slot in slot_of.items()
        if type(call.leaves[at]) is int or is_index(call.leaves[at])
    }
    program: _Replayable | _TooLarge | None = _TooLarge(nbytes, []) if nbytes else None
    recorded, step = None, None
    if staged:
        after = itertools.count(len(slots))
        places = [next(after) if closed_over and is_tracer(x) else None for x in constants]
        places += map(slot_of.get, staged.arguments)
        if nbytes:
            program = _TooLarge(nbytes, [staged.outputs[at] for at in staged.tested])
        else:
            inputs = [*constants, *(call.leaves[at] for at in staged.arguments)]
            sources = [_source(*pair) for pair in zip(inputs, places, strict=True)]
            x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
            program = _Replayable(staged.code, sources, staged.outputs, staged.tested, x64)
        from_python = number is not None
        recorded = dataflow.recorded_step(staged.flow, places, integers, from_python)
        step = recorded or dataflow.step_counter(staged.flow, places, integers, from_python)
    if step is None and number is not None:
        named = dataflow.likeliest_step(integers, needs_a_name=True)
        step = InputPlus(None, number) if named is None else InputPlus(named)
    scalars = (
        x for x in outputs if not np.ndim(x) and jnp.issubdtype(jnp.result_type(x), jnp.floating)
    )
    results = [] if recorded else list(scalars)[:MOST_RESULTS]
    others, more = packing.flatten(label, [*closed_over, *results, flags], None)
    site = CallSite("rows", quota.series, (*slots, *(replace(slot, path="") for slot in others)))
    packing.check_limits(site, 1)
    capture = Capture(quota, site, len(slots), step, not recorded, len(results), program)
    return capture, [*operands, *more]


def _source(leaf: Any, slot: int | None) -> _Source:
    if slot is None:
        return _Source(None, lambda _: leaf)
    dtype = jax.typeof(leaf).dtype
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return _Source(slot, partial(jax.random.wrap_key_data, impl=jax.random.key_impl(leaf)))
    if dtype == jax.dtypes.float0:
        return _Source(slot, lambda value: np.zeros(value.shape, dtype))
    return _Source(slot, lambda value: np.asarray(value).astype(dtype))


# The primitive that sends the inputs, for the lanes whose outputs were bad
#
# Unlike snapshot, it leaves alone what the lanes of vmap share, such as a data set, and packs only
# the few lanes that the host asks for. Its operands are the device's number, whether each lane
# failed, and the values. ``mapped`` says for each value which of the lanes' axes it has.


_Mapped = tuple[tuple[bool, ...], ...]

_capture_p = Primitive("jax_monitor_capture")
_capture_p.multiple_results = True


def send_if_failed(capture: Capture, failed: Any, values: Sequence[Any]) -> None:
    _capture_p.bind(emit.device(), failed, *values, capture=capture, mapped=((),) * len(values))


def _of_lane(
    lane: Any, lanes: tuple[int, ...], values: Sequence[Any], mapped: _Mapped
) -> list[Any]:
    index = [lane // int(np.prod(lanes[axis + 1 :])) % size for axis, size in enumerate(lanes)]
    picks = (tuple(at for at, has in zip(index, own, strict=True) if has) for own in mapped)
    return [value[pick] if pick else value for value, pick in zip(values, picks, strict=True)]


@jax.transfer_guard("allow")
def _run_eagerly(
    device: Any, failed: Any, *values: Any, capture: Capture, mapped: _Mapped
) -> list[Any]:
    failed = np.asarray(failed)
    for lane in np.flatnonzero(failed).tolist():
        if capture.quota.claim(chain := int(device) * failed.size + lane):
            own = map(np.asarray, _of_lane(lane, failed.shape, values, mapped))
            leaves = [leaf.astype(packing.operand_dtype(leaf.dtype)) for leaf in own]
            lines = packed.pack(capture.site, np.array(0), np.array(chain), np.array(True), leaves)
            capture.take(lines)
    return []


@jax.transfer_guard("allow")
def _batch(operands: Sequence[Any], axes: Sequence[Any], capture: Capture, mapped: _Mapped) -> Any:
    failed = (
        emit.as_lanes(operands, axes)[1]
        if axes[1] is None
        else jnp.moveaxis(operands[1], axes[1], 0)
    )
    pairs = list(zip(operands[2:], axes[2:], strict=True))
    values = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = tuple((axis is not None, *own) for (_, axis), own in zip(pairs, mapped, strict=True))
    return _capture_p.bind(operands[0], failed, *values, capture=capture, mapped=mapped), []


def _jvp(primals: Any, _: Any, **params: Any) -> Any:
    return _capture_p.bind(*primals, **params), []


def _lower(ctx: Any, *operands: Any, capture: Capture, mapped: _Mapped) -> Any:
    target = Target.of(ctx)

    def program(device: Any, failed: Any, *values: Any) -> list[Any]:
        def send(left: Any) -> Any:
            lane = jnp.argmax(left).astype(np.int32)
            own = _of_lane(lane, failed.shape, [packing.whole(x) for x in values], mapped)
            header = np.int32(0), device * np.int32(failed.size) + lane, np.True_
            target.send(capture.take, packing.pack(*header, own, numbered=False))
            return left.at[lane].set(False)

        def send_those_wanted() -> None:
            lanes = packing.whole(failed).ravel()
            steps, devices = jnp.zeros(lanes.shape, np.int32), jnp.broadcast_to(device, lanes.shape)
            gate = lambda chain, _: capture.quota.claim(chain)
            lax.while_loop(jnp.any, send, finiteness.wanted(gate, lanes, steps, devices))

        if failed.size:
            lax.cond(packing.any_kept(failed), send_those_wanted, lambda: None)
        return []

    return mlir.lower_fun(program, multiple_results=True)(ctx, *operands)


_capture_p.def_impl(_run_eagerly)
dispatch.calls_back(_capture_p, lambda *_, **__: [])
batching.primitive_batchers[_capture_p] = _batch
ad.primitive_jvps[_capture_p] = _jvp
ad.primitive_transposes[_capture_p] = lambda _, *operands, **__: [None] * len(operands)
guards[_capture_p] = by_flag(1)
mlir.register_lowering(_capture_p, _lower, cacheable=False)
