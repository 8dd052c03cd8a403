"""Rows that leave a loop in blocks, from a buffer that it carries.

Every loop that records, at any depth, becomes two::

    while it is not finished:
        if the block is over: send it
        while it is not finished and the block is not over: one iteration

The inner one has no callback. That matters: even one that never fires can double a tiny step.

On CPU the innermost loop gets a third level, which iterates on a small scratch buffer until a line
is kept. XLA runs a computation's operations in plain sequence only if all their arrays are small;
next to the buffer, a tiny step goes through its concurrent scheduler, at 1.4 to 3 times the time.
A call or a branch would also keep them apart, but XLA moves constants into loops only, and out of
loops only, so results would change in the last bit.

On an accelerator the host waits for the device at each branch, and at each iteration of a loop
whose length it does not know. So there the innermost ``scan`` runs in *stretches* of fixed length.
A second copy of its body takes single steps, where the block or the loop has no room for a stretch.

A library's loop is rewritten too, if its body has called ``pace``. The host can then end it after
any block.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from monitor_client import notices
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing import (
    dispatch,
    jax_internals,
    row_buffer,
    sites,
    staging,
    stopping,
    walker,
)
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import Code, ScanForm, Values
from monitor_client.tracing.row_buffer import BufferState, Pace, RowBuffer, same_everywhere
from monitor_client.tracing.via_callback import Target, is_question
from monitor_client.tracing.walker import Loop, Walker, marked_p, unmarked
from monitor_core import interrupts
from monitor_core.protocol.limits import KIB, MIB

_Loop = tuple[Any, BufferState]

_CARRIED_SIZES = [row_buffer.SMALL_TRACK_BYTES // WORD_BYTES] * 6

# Of one site's lines in an iteration. A CPU takes as long to copy more as to call back.
_LARGEST_BYTES = 256 * KIB
_LARGEST_ON_ACCELERATORS = 4 * MIB
_SHORTEST_STRETCH = 8

_COMPILED_LOOPS = 256

# JAX finds compiled code by the identity of a jaxpr, so marking one must always give the same.
_marked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

_pace_p = Primitive("jax_monitor_pace")
_pace_p.multiple_results = True


def _run_buffered(target: Target, loop: Loop, *operands: Any) -> Values:
    pace = _pace_in(loop.body) or Pace()
    largest = _LARGEST_BYTES if target.on_cpu else _LARGEST_ON_ACCELERATORS
    if target.partitioned:  # a buffer gathers the devices at every step, but a stop needs one
        largest = row_buffer.SMALL_TRACK_BYTES // 2 * pace.stoppable
    # If inner loops counted their iterations too, a stop would end them half done.
    bursts = sites.bursts(loop, largest, in_inner_loops=not pace.stoppable)
    if not (bursts or pace.stoppable):
        return loop.plain(*operands)

    def rewritten(*operands: Any) -> Values:
        iterations = loop.length if sites.is_innermost(loop) else None
        sizes = row_buffer.sizes_for(bursts, iterations, target)
        buffer = RowBuffer(bursts, sizes, target, pace)
        use_scratch = target.on_cpu and buffer.has_small_lines and not target.partitioned
        outputs, state = _Rewriter(buffer, loop, use_scratch).loop(
            loop, operands, row_buffer.start(sizes)
        )
        buffer.send(state)
        return outputs

    try:
        jaxpr = jax.make_jaxpr(rewritten)(*operands)
    except Exception as error:  # the form of JAX's loops changes between its releases
        if interrupts.raised(error):
            raise
        notices.warn(
            f"buffered() could not rewrite a loop under JAX {jax.__version__}, so it records the "
            f"same rows unbuffered. Upgrade jax-monitor, or report this: {error!r}"
        )
        return loop.plain(*operands)
    return list(jaxpr_as_fun(jaxpr)(*operands))


class _Rewriter(Walker[BufferState]):
    def __init__(
        self, buffer: RowBuffer, root: Loop | None = None, use_scratch: bool = False
    ) -> None:
        self._buffer, self._root = buffer, root
        self._use_scratch = use_scratch
        # Read before the loop, since JAX 0.8.0 aborts on an axis_index in one with no callback.
        axes = jax.sharding.get_abstract_mesh().manual_axes
        self._indices = {axis: lax.axis_index(axis) for axis in axes}

    def enters(self, eqn: JaxprEqn) -> bool:
        return any(site in self._buffer for site in sites.call_sites(eqn))

    def operation(
        self, eqn: JaxprEqn, operands: Values, state: BufferState
    ) -> tuple[Values, BufferState]:
        primitive, params = unmarked(eqn)
        if primitive is emit_p and params["site"] in self._buffer:
            return [], self._buffer.write(state, params["site"], operands, params["numbered"])
        if (axis := jax_internals.axis_read_by(eqn)) in self._indices:
            return [self._indices[axis]], state
        return jax_internals.bind(primitive, operands, params), state

    def repeat(
        self,
        loop: Loop,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, BufferState], _Loop],
        tested: tuple[Any, Values],
        state: BufferState,
    ) -> _Loop:
        anywhere = lambda tested: same_everywhere(unfinished(tested))
        return self._in_blocks(loop, anywhere, iterate, (tested, state))

    def scan(self, loop: Loop, operands: Values, state: BufferState) -> tuple[Values, BufferState]:
        """It becomes a ``while``, since a ``scan`` cannot pause when a block is over."""
        form = ScanForm.of(loop.params)
        consts, carry, xs = jax_internals.scan_operands(operands, loop.params)
        ys = [jax_internals.empty_stack(y, form.length) for y in form.body.out_avals[len(carry) :]]
        first_x, along = len(operands) - len(xs), {"axis": 0, "allow_negative_indices": False}

        def element(position: int, index: Any) -> Any:
            if position in loop.ranges:  # reading it would bring a large buffer near the body
                return index.astype(operands[position].dtype)
            return lax.dynamic_index_in_dim(operands[position], index, keepdims=False, **along)

        def steps(count: int, at: Any, state: BufferState) -> _Loop:
            done, carry, ys = at
            for _ in range(count):
                index = form.length - 1 - done if form.reverse else done
                x = [element(position, index) for position in range(first_x, len(operands))]
                carry, y, state = self.scan_step(form, consts, carry, x, state)
                pairs = zip(ys, y, strict=True)
                ys = [lax.dynamic_update_index_in_dim(*pair, index, **along) for pair in pairs]
                done = done + 1
            return (done, carry, ys), state

        at: Any = (jnp.zeros((), int), carry, ys)
        if form.trips:
            # Beside xs or ys, the body has large buffers whatever we do.
            lean = not ys and loop.ranges.issuperset(range(first_x, len(operands)))
            length, trip = form.trips * form.unroll, partial(steps, form.unroll)
            if (stretch := self._stretch(loop, form.trips)) > 1:
                left = lambda at: (length - at[0]) // form.unroll
                at, state = self._in_stretches(loop, stretch, left, trip, (at, state))
            else:
                at, state = self._in_blocks(
                    loop, lambda at: at[0] < length, trip, (at, state), lean
                )
        (_, carry, ys), state = steps(form.left_over, at, state)
        return [*carry, *ys], state

    def _stretch(self, loop: Loop, trips: int) -> int:
        """Its length. Eight stretches leave little of a short loop to the single steps."""
        inside = (eqn for eqn in sites.effectful(loop.body) if Loop.of(eqn))
        if not self._buffer.on_accelerator or any(map(self.enters, inside)):
            return 1
        if self._indices and _joins_devices(loop.body):
            return 1  # each device has blocks of its own, so they might be in different copies
        return min(max(trips // 8 - 1, _SHORTEST_STRETCH), trips, self._buffer.longest_stretch)

    def _in_stretches(
        self,
        loop: Loop,
        stretch: int,
        left: Callable[[Any], Any],
        iterate: Callable[[Any, BufferState], _Loop],
        first: _Loop,
    ) -> _Loop:
        buffer, iteration = self._buffer, partial(self._iteration, iterate)

        def stride(at: _Loop) -> Any:
            return jnp.where((left(at[0]) >= stretch) & (at[1].allowed >= stretch), stretch, 1)

        def going_by(steps: int, at: _Loop) -> Any:
            return (left(at[0]) > 0) & (stride(at) == steps) & buffer.has_room(at[1], steps)

        def block(at: _Loop) -> _Loop:
            at = at[0], self._begin_block(loop, at[1], stride(at))
            whole = partial(lax.fori_loop, 0, stretch, lambda _, at: iteration(at))
            at = lax.while_loop(partial(going_by, stretch), whole, at)
            return lax.while_loop(partial(going_by, 1), iteration, at)

        return self._while_allowed(lambda carry: left(carry) > 0, block, first)

    def _in_blocks(
        self,
        loop: Loop,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, BufferState], _Loop],
        first: _Loop,
        lean: bool = True,
    ) -> _Loop:
        buffer, iteration = self._buffer, partial(self._iteration, iterate)
        use_scratch = self._use_scratch and lean and sites.is_innermost(loop)

        def going(loop: Any) -> Any:
            return unfinished(loop[0]) & buffer.has_room(loop[1])

        def until_a_line(loop: Any) -> Any:
            carry, state, scratch = loop
            idle = lambda loop: unfinished(loop[0]) & buffer.is_idle(loop[1])
            afresh = lambda loop: iteration((loop[0], loop[1]._replace(tracks=buffer.scratch())))
            carry, written = lax.while_loop(
                idle, afresh, (carry, row_buffer.rewound(state, scratch))
            )
            return carry, buffer.append(state, written), written.tracks

        def block(at: _Loop) -> _Loop:
            carry, state = at[0], self._begin_block(loop, at[1])
            if use_scratch:
                return lax.while_loop(going, until_a_line, (carry, state, buffer.scratch()))[:2]
            return lax.while_loop(going, iteration, (carry, state))

        return self._while_allowed(unfinished, block, first)

    def _iteration(self, iterate: Callable[[Any, BufferState], _Loop], at: _Loop) -> _Loop:
        carry, state = iterate(*at)
        return carry, self._buffer.count(state)

    def _begin_block(self, loop: Loop, state: BufferState, iterations: Any = 1) -> BufferState:
        """An inner loop goes on with the block that it finds, if that has room."""
        buffer = self._buffer
        if loop is self._root and buffer.on_accelerator:  # the first is empty, and starts the clock
            return buffer.send(state)
        return lax.cond(buffer.has_room(state, iterations), lambda state: state, buffer.send, state)  # type: ignore[no-any-return]

    def _while_allowed(
        self, unfinished: Callable[[Any], Any], block: Callable[[_Loop], _Loop], first: _Loop
    ) -> _Loop:
        return lax.while_loop(lambda at: unfinished(at[0]) & (at[1].allowed > 0), block, first)


def _joins_devices(code: Code) -> bool:
    """Whether they meet in a collective, or must agree on the answer to a question."""
    return any(
        jax_internals.is_collective(eqn)
        or is_question(eqn)
        or any(map(_joins_devices, jax_internals.inner_jaxprs(unmarked(eqn)[1])))
        for eqn in code.eqns
    )


# A library's loop


def pace(how: Pace) -> None:
    """Has the nearest loop around this call send its rows in blocks, as under ``buffered``."""
    _pace_p.bind(pace=how)


def _pace_in(code: Code) -> Pace | None:
    """That of the loop whose body is ``code``."""
    found = (eqn for eqn in sites.effectful(code, in_loops=False) if eqn.primitive is _pace_p)
    return next((eqn.params["pace"] for eqn in found), None)


@dispatch.before_lowering
def _mark_paced(eqn: JaxprEqn) -> Any:
    """The library has called ``jit`` itself, so this is our first sight of its loop."""
    if eqn.primitive is marked_p or all(e.primitive is not _pace_p for e in sites.effectful(eqn)):
        return eqn
    if (loop := Loop.of(eqn)) and _pace_in(loop.body) and sites.is_plain(eqn):
        return walker.marked(eqn, frozenset())
    inside = lambda code: jax_internals.with_equations(code, _mark_paced)
    return eqn.replace(params=jax_internals.with_inner_code(eqn.params, inside))


def _pace_eagerly(pace: Pace) -> Values:
    if pace.stoppable:
        stopping.is_asked()  # the run remembers it
    return []


def start_carried(buffered: bool) -> BufferState:
    """The buffer for a loop that Python runs, and whose carry we can add to.

    Its shape is fixed, since the carry is made before anyone knows what will be recorded. If it is
    not ``buffered`` it has no tracks, and only tells whether the loop was stopped.
    """
    return row_buffer.start(_CARRIED_SIZES if buffered else [])


def is_stopped(state: BufferState) -> Any:
    return state.allowed == row_buffer.STOP


def ended(state: BufferState, last: Any) -> BufferState:
    """For a compiled loop, which was stopped unless it ends with its ``last`` iteration."""
    return state._replace(allowed=jnp.where(last, 0, jnp.int32(row_buffer.STOP)))


def record_carried(state: BufferState, calls: Callable[[], None], last: Any) -> BufferState:
    """One iteration's ``calls``: the same each time, and each under a name of its own.

    Rows that do not fit the buffer take the plain path. The buffer is sent when ``last`` holds.
    """
    code = jax.make_jaxpr(calls)()
    lines: Counter[CallSite] = Counter()
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            lines[eqn.params["site"]] += eqn.invars[2].aval.size
    small = [(site, n) for site, n in lines.items() if 0 < n * site.words <= _CARRIED_SIZES[0]]
    bursts = dict(small[: len(_CARRIED_SIZES)])
    used, spare = state.tracks[: len(bursts)], state.tracks[len(bursts) :]
    buffer = RowBuffer(bursts, _CARRIED_SIZES[: len(bursts)], None, Pace(stoppable=True))
    _, state = _Rewriter(buffer).run(code, state._replace(tracks=used))
    state = state._replace(done=state.done + 1)
    state = lax.cond(buffer.has_room(state) & ~last, lambda state: state, buffer.send, state)
    return state._replace(tracks=state.tracks + spare)


def mark(code: Code) -> Any:
    """``code``, with its outermost recording loops marked, to be rewritten when they are lowered.

    Until then, transformations from outside still see the loop that the user wrote: ``vmap``
    batches and marks it again, and differentiation unmarks it, since the rewritten loop has no
    reverse mode.
    """
    if not sites.records(code):
        return code
    if code not in _marked:
        changed = (
            _mark_open(code)
            if jax_internals.is_open(code)
            else jax_internals.with_opened(code, mark)
        )
        # None, since a value that is its own key would never be freed.
        _marked[code] = None if changed is code else changed
    return _marked[code] or code


def _mark_open(jaxpr: Jaxpr) -> Any:
    ranges = walker.ranges_in(jaxpr)
    eqns = [_mark_equation(eqn, ranges) for eqn in jaxpr.eqns]
    same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if same else jaxpr.replace(eqns=eqns)


def _mark_equation(eqn: JaxprEqn, ranges: frozenset[Var]) -> Any:
    if Loop.of(eqn) and sites.records(eqn) and sites.is_plain(eqn):
        return walker.marked(eqn, ranges)
    params = jax_internals.with_inner_code(eqn.params, mark)
    return eqn if params is eqn.params else eqn.replace(params=params)


@lru_cache(_COMPILED_LOOPS)
def _compiled(loop: Loop) -> Any:
    return jax.jit(lambda *operands: marked_p.bind(*operands, loop=loop))


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], loop: Loop) -> tuple[Any, Any]:
    def batched() -> Any:
        fresh = loop.with_fresh_ranges(operands)
        return jax_internals.batch(loop.primitive, axis, fresh, dims, loop.params)

    jaxpr, rebuild = staging.trace(batched)
    outputs, output_dims = rebuild(jaxpr_as_fun(mark(jaxpr))())
    return outputs, output_dims


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], loop: Loop) -> Any:
    return jax_internals.jvp(loop.primitive, primals, tangents, loop.params)


def _lower(ctx: Any, *operands: Any, loop: Loop) -> Any:
    program = partial(_run_buffered, Target.of(ctx), loop)
    return mlir.lower_fun(program, multiple_results=True)(ctx, *operands)


_pace_p.def_impl(_pace_eagerly)
dispatch.calls_back(_pace_p, lambda pace: [])
mlir.register_lowering(_pace_p, lambda _, pace: [])
marked_p.def_impl(lambda *operands, loop: _compiled(loop)(*operands))
marked_p.def_effectful_abstract_eval(
    lambda *avals, loop: loop.primitive.abstract_eval(*avals, **loop.params)
)
batching.fancy_primitive_batchers[marked_p] = _batch
ad.primitive_jvps[marked_p] = _jvp
mlir.register_lowering(marked_p, _lower, cacheable=False)
