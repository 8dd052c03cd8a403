"""Running a loop with a tape threaded through it.

Every loop that records, at any depth, becomes two::

    while it is not finished:
        if the block is over: send it
        while it is not finished and the block is not over: one iteration

The inner one has no callback. That matters: even one that never fires can double a tiny step.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, primitives

from monitor_client.tracing.buffering import sites
from monitor_client.tracing.buffering.sites import Loop
from monitor_client.tracing.buffering.tape import State, Tape, same_everywhere
from monitor_client.tracing.callbacks import Target
from monitor_client.tracing.primitive import emit_p

_Values = list[Any]


def run(target: Target, loop: Loop, *operands: Any) -> _Values:
    # Where the compiler spreads the code over devices, a tape would gather them at every step.
    bursts = {} if target.partitioned else sites.bursts(loop)
    if not bursts:
        return list(loop.plain(*operands))
    tape = Tape(target, bursts, sites.iterations(loop))
    outputs, state = _Rewriter(tape).control(loop.primitive, loop.params, operands, tape.start())
    tape.send(state)
    return outputs


class _Rewriter:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def evaluate(
        self, code: Jaxpr | ClosedJaxpr, state: State, *arguments: Any
    ) -> tuple[_Values, State]:
        jaxpr, consts = (code.jaxpr, code.consts) if isinstance(code, ClosedJaxpr) else (code, [])
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> _Values:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                outputs, state = self._equation(eqn, read(eqn.invars), state)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars), state

    def control(
        self, primitive: Primitive, params: dict[str, Any], operands: Sequence[Any], state: State
    ) -> tuple[_Values, State]:
        if primitive is primitives.scan_p:
            return self._scan(params, list(operands), state)
        if primitive is primitives.while_p:
            return self._while(params, list(operands), state)
        if primitive is primitives.cond_p:
            branches = [partial(self.evaluate, branch) for branch in params["branches"]]
            return lax.switch(operands[0], branches, state, *operands[1:])  # type: ignore[no-any-return]
        return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], state, *operands)

    def _equation(self, eqn: JaxprEqn, operands: _Values, state: State) -> tuple[_Values, State]:
        primitive, params = sites.unmarked(eqn)
        if primitive is emit_p:
            if params["source"] in self._tape:
                return [], self._tape.write(state, params["source"], operands, params["numbered"])
        elif any(source in self._tape for source in sites.sources(eqn)):
            return self.control(primitive, params, operands, state)
        outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
        return outputs if primitive.multiple_results else [outputs], state

    def _repeat(
        self,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, State], tuple[Any, State]],
        carry: Any,
        state: State,
    ) -> tuple[Any, State]:
        tape = self._tape

        def iteration(both: tuple[Any, State]) -> tuple[Any, State]:
            carry, state = iterate(*both)
            return carry, state._replace(done=state.done + 1)

        def block(both: tuple[Any, State]) -> tuple[Any, State]:
            carry, state = both
            state = lax.cond(tape.has_room(state), lambda state: state, tape.send, state)
            going = lambda both: unfinished(both[0]) & tape.has_room(both[1])
            return lax.while_loop(going, iteration, (carry, state))

        return lax.while_loop(lambda both: unfinished(both[0]), block, (carry, state))

    def _while(
        self, params: dict[str, Any], operands: _Values, state: State
    ) -> tuple[_Values, State]:
        for_test, for_body, carry = _split(operands, params["cond_nconsts"], params["body_nconsts"])

        def test(carry: _Values, state: State) -> tuple[tuple[Any, _Values], State]:
            (going,), state = self.evaluate(params["cond_jaxpr"], state, *for_test, *carry)
            return (going, carry), state

        def iterate(tested: tuple[Any, _Values], state: State) -> tuple[Any, State]:
            going, old = tested
            new, state = self.evaluate(params["body_jaxpr"], state, *for_body, *old)
            if np.ndim(going):  # under vmap, a lane that has finished keeps its carry
                new = [_select_lanes(going, a, b) for a, b in zip(new, old, strict=True)]
            return test(new, state)

        unfinished = lambda tested: same_everywhere(jnp.any(tested[0]))
        (_, carry), state = self._repeat(unfinished, iterate, *test(carry, state))
        return carry, state

    def _scan(
        self, params: dict[str, Any], operands: _Values, state: State
    ) -> tuple[_Values, State]:
        consts, carry, xs = _split(operands, params["num_consts"], params["num_carry"])
        body, length = params["jaxpr"], params["length"]
        trips, unroll, left_over = sites.unrolling(params)
        ys = [_room_for(aval, length) for aval in body.out_avals[len(carry) :]]

        def steps(count: int, loop: Any, state: State) -> tuple[Any, State]:
            done, carry, ys = loop
            for _ in range(count):
                at = {"axis": 0, "allow_negative_indices": False}
                index = length - 1 - done if params["reverse"] else done
                x = [lax.dynamic_index_in_dim(x, index, keepdims=False, **at) for x in xs]
                outputs, state = self.evaluate(body, state, *consts, *carry, *x)
                carry, y = _split(outputs, len(carry))
                ys = [
                    lax.dynamic_update_index_in_dim(*both, index, **at)
                    for both in zip(ys, y, strict=True)
                ]
                done = done + 1
            return (done, carry, ys), state

        loop: Any = (jnp.zeros((), int), carry, ys)
        if trips:
            unfinished = lambda loop: loop[0] < trips * unroll
            loop, state = self._repeat(unfinished, partial(steps, unroll), loop, state)
        (_, carry, ys), state = steps(left_over, loop, state)
        return [*carry, *ys], state


def _split(values: _Values, *sizes: int) -> list[_Values]:
    bounds = [0, *np.cumsum(sizes), len(values)]
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def _select_lanes(going: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(going, np.shape(new), range(going.ndim)), new, old)


def _room_for(aval: Any, length: int) -> Any:
    room = lax.empty((length, *aval.shape), aval.dtype)
    return lax.pcast(room, tuple(aval.mat.varying), to="varying") if aval.mat.varying else room
