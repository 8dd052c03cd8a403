"""Running a loop with a tape threaded through it.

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

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from monitor_client import notices
from monitor_client.tracing.buffering import sites
from monitor_client.tracing.buffering.sites import Loop
from monitor_client.tracing.buffering.tape import (
    Tape,
    TapeState,
    rewound,
    same_everywhere,
    sizes_for,
    start,
)
from monitor_client.tracing.jaxpr import walker
from monitor_client.tracing.primitives.callbacks import Target
from monitor_client.tracing.primitives.emit import emit_p

_Values = list[Any]
_Loop = tuple[Any, TapeState]


def run(target: Target, loop: Loop, *operands: Any) -> _Values:
    # Where the compiler spreads the code over devices, a tape would gather them at every step.
    bursts = {} if target.partitioned else sites.bursts(loop)
    if not bursts:
        return list(loop.plain(*operands))

    def rewritten(*operands: Any) -> _Values:
        sizes = sizes_for(bursts, loop.params.get("length") if loop.innermost else None)
        tape = Tape(bursts, sizes, target.exchange)
        rewriter = Rewriter(tape, use_scratch=target.on_cpu and tape.has_small_lines)
        outputs, state = rewriter.loop(loop, operands, start(sizes))
        tape.send(state)
        return outputs

    try:
        jaxpr = jax.make_jaxpr(rewritten)(*operands)
    except Exception as error:  # the form of JAX's loops changes between its releases
        notices.warn(
            f"buffered() could not rewrite a loop under JAX {jax.__version__}, so it records the "
            f"same rows unbuffered. Upgrade jax-monitor, or report this: {error!r}"
        )
        return list(loop.plain(*operands))
    return list(jaxpr_as_fun(jaxpr)(*operands))


class Rewriter:
    def __init__(self, tape: Tape, use_scratch: bool = False) -> None:
        self._tape = tape
        self._use_scratch = use_scratch

    def evaluate(
        self, code: Jaxpr | ClosedJaxpr, state: TapeState, *arguments: Any
    ) -> tuple[_Values, TapeState]:
        ranges = sites.ranges(walker.opened(code))

        def apply(eqn: JaxprEqn, operands: _Values) -> _Values:
            nonlocal state
            outputs, state = self._equation(eqn, operands, state, ranges)
            return outputs

        return walker.interpret(code, arguments, apply), state

    def loop(
        self, loop: Loop, operands: Sequence[Any], state: TapeState
    ) -> tuple[_Values, TapeState]:
        rewrite = self._scan if loop.primitive is primitives.scan_p else self._while
        return rewrite(loop, list(operands), state)

    def _equation(
        self, eqn: JaxprEqn, operands: _Values, state: TapeState, ranges: set[Any]
    ) -> tuple[_Values, TapeState]:
        primitive, params = sites.unmarked(eqn)
        if not any(site in self._tape for site in sites.call_sites(eqn)):
            return walker.bind(primitive, operands, params), state
        if primitive is emit_p:
            return [], self._tape.write(state, params["site"], operands, params["numbered"])
        if loop := Loop.of(eqn, ranges):
            return self.loop(loop, operands, state)
        if primitive is primitives.cond_p:
            branches = [partial(self.evaluate, branch) for branch in params["branches"]]
            return lax.switch(operands[0], branches, state, *operands[1:])  # type: ignore[no-any-return]
        return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], state, *operands)

    def _repeat(
        self,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, TapeState], tuple[Any, TapeState]],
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

    def _while(self, loop: Loop, operands: _Values, state: TapeState) -> tuple[_Values, TapeState]:
        params = loop.params
        for_test, for_body, carry = walker.while_operands(operands, params)

        def test(carry: _Values, state: TapeState) -> tuple[tuple[Any, _Values], TapeState]:
            (going,), state = self.evaluate(params["cond_jaxpr"], state, *for_test, *carry)
            return (going, carry), state

        def iterate(tested: tuple[Any, _Values], state: TapeState) -> tuple[Any, TapeState]:
            going, old = tested
            new, state = self.evaluate(params["body_jaxpr"], state, *for_body, *old)
            return test(walker.where_going(going, new, old), state)

        unfinished = lambda tested: same_everywhere(jnp.any(tested[0]))
        (_, carry), state = self._repeat(unfinished, iterate, test(carry, state), loop.innermost)
        return carry, state

    def _scan(self, loop: Loop, operands: _Values, state: TapeState) -> tuple[_Values, TapeState]:
        params = loop.params
        consts, carry, xs = walker.scan_operands(operands, params)
        body, length = params["jaxpr"], params["length"]
        trips, unroll, left_over = sites.unrolling(params)
        ys = [_room_for(aval, length) for aval in body.out_avals[len(carry) :]]
        first_x, along = len(operands) - len(xs), {"axis": 0, "allow_negative_indices": False}

        def element(position: int, index: Any) -> Any:
            if position in loop.ranges:  # reading it would bring a large buffer near the body
                return index.astype(operands[position].dtype)
            return lax.dynamic_index_in_dim(operands[position], index, keepdims=False, **along)

        def steps(count: int, at: Any, state: TapeState) -> _Loop:
            done, carry, ys = at
            for _ in range(count):
                index = length - 1 - done if params["reverse"] else done
                x = [element(position, index) for position in range(first_x, len(operands))]
                outputs, state = self.evaluate(body, state, *consts, *carry, *x)
                carry, y = outputs[: len(carry)], outputs[len(carry) :]
                pairs = zip(ys, y, strict=True)
                ys = [lax.dynamic_update_index_in_dim(*pair, index, **along) for pair in pairs]
                done = done + 1
            return (done, carry, ys), state

        at: Any = (jnp.zeros((), int), carry, ys)
        if trips:
            # Beside xs or ys, the body has large buffers whatever we do.
            lean = not ys and loop.ranges.issuperset(range(first_x, len(operands)))
            unfinished = lambda at: at[0] < trips * unroll
            at, state = self._repeat(
                unfinished, partial(steps, unroll), (at, state), lean and loop.innermost
            )
        (_, carry, ys), state = steps(left_over, at, state)
        return [*carry, *ys], state


def _room_for(aval: Any, length: int) -> Any:
    room = lax.empty((length, *aval.shape), aval.dtype)
    return lax.pcast(room, tuple(aval.mat.varying), to="varying") if aval.mat.varying else room
