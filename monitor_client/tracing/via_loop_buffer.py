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
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from monitor_client import notices
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing import jax_internals, row_buffer, sites, staging, stopping, walker
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import Code, ScanForm, Values
from monitor_client.tracing.row_buffer import BufferState, RowBuffer, same_everywhere
from monitor_client.tracing.via_callback import Target
from monitor_client.tracing.walker import Loop, Walker, marked_p, unmarked
from monitor_core import interrupts
from monitor_core.protocol.limits import KIB

_Loop = tuple[Any, BufferState]

# Together under the size at which io_callback can hang (see via_callback.py).
_CARRIED_SIZES = [16 * KIB // WORD_BYTES] * 6

_COMPILED_LOOPS = 256

# JAX finds compiled code by the identity of a jaxpr, so marking one must always give the same.
_marked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _run_buffered(target: Target, loop: Loop, *operands: Any) -> Values:
    # Where the compiler spreads the code over devices, a buffer would gather them at every step.
    bursts = {} if target.partitioned else sites.bursts(loop)
    if not bursts:
        return loop.plain(*operands)

    def rewritten(*operands: Any) -> Values:
        sizes = row_buffer.sizes_for(bursts, loop.length if sites.is_innermost(loop) else None)
        buffer = RowBuffer(bursts, sizes, target)
        rewriter = _Rewriter(buffer, use_scratch=target.on_cpu and buffer.has_small_lines)
        outputs, state = rewriter.loop(loop, operands, row_buffer.start(sizes))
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
    def __init__(self, buffer: RowBuffer, use_scratch: bool = False) -> None:
        self._buffer = buffer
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
        return self._in_blocks(anywhere, iterate, (tested, state), sites.is_innermost(loop))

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
            unfinished = lambda at: at[0] < form.trips * form.unroll
            trip = partial(steps, form.unroll)
            at, state = self._in_blocks(
                unfinished, trip, (at, state), lean and sites.is_innermost(loop)
            )
        (_, carry, ys), state = steps(form.left_over, at, state)
        return [*carry, *ys], state

    def _in_blocks(
        self,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, BufferState], tuple[Any, BufferState]],
        first: _Loop,
        may_use_scratch: bool,
    ) -> _Loop:
        buffer = self._buffer

        def iteration(loop: _Loop) -> _Loop:
            carry, state = iterate(*loop)
            return carry, buffer.count(state)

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

        def block(loop: _Loop) -> _Loop:
            carry, state = loop
            state = lax.cond(buffer.has_room(state), lambda state: state, buffer.send, state)
            if may_use_scratch and self._use_scratch:
                return lax.while_loop(going, until_a_line, (carry, state, buffer.scratch()))[:2]
            return lax.while_loop(going, iteration, (carry, state))

        return lax.while_loop(lambda loop: unfinished(loop[0]), block, first)


def start_carried(buffered: bool) -> BufferState:
    """The buffer for a loop that we cannot rewrite, but whose carry we can add to.

    Its shape is fixed, since the carry is made before anyone knows what will be recorded. If it is
    not ``buffered`` it has no tracks, and only carries a request to stop.
    """
    return row_buffer.start(_CARRIED_SIZES if buffered else [])


def is_stopped(state: BufferState) -> Any:
    return state.allowed == row_buffer.STOP


def record_carried(state: BufferState, calls: Callable[[], None], last: Any) -> BufferState:
    """One iteration's ``calls``: the same each time, and each under a name of its own.

    Rows that do not fit the buffer take the plain path. The buffer is sent when ``last`` holds.
    """
    if not state.tracks:
        calls()
        return state._replace(allowed=jnp.where(stopping.poll(), row_buffer.STOP, state.allowed))
    code = jax.make_jaxpr(calls)()
    lines: Counter[CallSite] = Counter()
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            lines[eqn.params["site"]] += eqn.invars[2].aval.size
    small = [(site, n) for site, n in lines.items() if 0 < n * site.words <= _CARRIED_SIZES[0]]
    bursts = dict(small[: len(_CARRIED_SIZES)])
    used, spare = state.tracks[: len(bursts)], state.tracks[len(bursts) :]
    buffer = RowBuffer(bursts, _CARRIED_SIZES[: len(bursts)], None)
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


marked_p.def_impl(lambda *operands, loop: _compiled(loop)(*operands))
marked_p.def_effectful_abstract_eval(
    lambda *avals, loop: loop.primitive.abstract_eval(*avals, **loop.params)
)
batching.fancy_primitive_batchers[marked_p] = _batch
ad.primitive_jvps[marked_p] = _jvp
mlir.register_lowering(marked_p, _lower, cacheable=False)
