"""This module rewrites a loop so that it carries a tape, and writes its rows there.

Every loop that records, at any depth, becomes two::

    while it is not finished:
        if the block is over: send it
        while it is not finished and the block is not over: one iteration

The inner one has no callback. That matters: even one that never fires can double a tiny step.

On CPU the innermost loop gets a third level, which iterates on a small scratch tape until a line is
kept. XLA runs a computation's operations in plain sequence only if all their buffers are small;
next to the tape, a tiny step goes through its concurrent scheduler, at 1.4 to 3 times the time.
A call or a branch would also keep them apart, but XLA moves constants into loops only, and out of
loops only, so results would change in the last bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from monitor_client import notices
from monitor_client.buffering.row_buffer import (
    BufferState,
    RowBuffer,
    rewound,
    same_everywhere,
    sizes_for,
    start,
)
from monitor_client.tracing import sites, versions
from monitor_client.tracing.callbacks import Target
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.loops import Loop, unmarked
from monitor_client.tracing.versions import ScanForm, Values
from monitor_client.tracing.walker import Walker
from monitor_core import interrupts

_Loop = tuple[Any, BufferState]


def run(target: Target, loop: Loop, *operands: Any) -> Values:
    # Where the compiler spreads the code over devices, a tape would gather them at every step.
    bursts = {} if target.partitioned else sites.bursts(loop)
    if not bursts:
        return loop.plain(*operands)

    def rewritten(*operands: Any) -> Values:
        sizes = sizes_for(bursts, loop.length if sites.is_innermost(loop) else None)
        tape = RowBuffer(bursts, sizes, target)
        rewriter = Rewriter(tape, use_scratch=target.on_cpu and tape.has_small_lines)
        outputs, state = rewriter.loop(loop, operands, start(sizes))
        tape.send(state)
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


class Rewriter(Walker[BufferState]):
    def __init__(self, tape: RowBuffer, use_scratch: bool = False) -> None:
        self._tape = tape
        self._use_scratch = use_scratch
        # Read before the loop, since JAX 0.8.0 aborts on an axis_index in one with no callback.
        axes = jax.sharding.get_abstract_mesh().manual_axes
        self._indices = {axis: lax.axis_index(axis) for axis in axes}

    def enters(self, eqn: JaxprEqn) -> bool:
        return any(site in self._tape for site in sites.call_sites(eqn))

    def operation(
        self, eqn: JaxprEqn, operands: Values, state: BufferState
    ) -> tuple[Values, BufferState]:
        primitive, params = unmarked(eqn)
        if primitive is emit_p and params["site"] in self._tape:
            return [], self._tape.write(state, params["site"], operands, params["numbered"])
        if primitive is lax.axis_index_p and params["axis_name"] in self._indices:
            return [self._indices[params["axis_name"]]], state
        return versions.bind(primitive, operands, params), state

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
        consts, carry, xs = versions.scan_operands(operands, loop.params)
        ys = [versions.empty_stack(y, form.length) for y in form.body.out_avals[len(carry) :]]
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
        tape = self._tape

        def iteration(loop: _Loop) -> _Loop:
            carry, state = iterate(*loop)
            return carry, tape.count(state)

        def going(loop: Any) -> Any:
            return unfinished(loop[0]) & tape.has_room(loop[1])

        def until_a_line(loop: Any) -> Any:
            carry, state, scratch = loop
            idle = lambda loop: unfinished(loop[0]) & tape.is_idle(loop[1])
            afresh = lambda loop: iteration((loop[0], loop[1]._replace(tracks=tape.scratch())))
            carry, written = lax.while_loop(idle, afresh, (carry, rewound(state, scratch)))
            return carry, tape.append(state, written), written.tracks

        def block(loop: _Loop) -> _Loop:
            carry, state = loop
            state = lax.cond(tape.has_room(state), lambda state: state, tape.send, state)
            if may_use_scratch and self._use_scratch:
                return lax.while_loop(going, until_a_line, (carry, state, tape.scratch()))[:2]
            return lax.while_loop(going, iteration, (carry, state))

        return lax.while_loop(lambda loop: unfinished(loop[0]), block, first)
