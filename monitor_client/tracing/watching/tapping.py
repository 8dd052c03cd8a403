"""Rebuilding a function with a call to record at the end of one loop's body."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from monitor_client import notices
from monitor_client.tracing.buffering import sites
from monitor_client.tracing.jaxpr import walker
from monitor_client.tracing.jaxpr.walker import Values
from monitor_client.tracing.watching import finding
from monitor_client.tracing.watching.finding import Turn

Tap = Callable[[Values, Any, Any, int | None], None]
"""Takes the carry, the step, whether the iteration counts, and the loop's length."""

_REMEMBERED = 32
_CUSTOM_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


class Tapper:
    """It remembers what it has built, since JAX finds compiled code by a jaxpr's identity."""

    def __init__(self, tap: Tap, every: Any, name: str) -> None:
        self._tap = tap
        self._every = every
        self._loop = lru_cache(_REMEMBERED)(self._build_loop)
        self._body = lru_cache(_REMEMBERED)(self._build_body)
        self._notice_derivative = _derivative_alarm(name)

    def run(self, code: Any, route: tuple[Turn, ...], *arguments: Any) -> Values:
        (position, branch), rest = route[0], route[1:]
        target, ranges = walker.opened(code).eqns[position], sites.ranges(walker.opened(code))

        def apply(eqn: JaxprEqn, operands: Values) -> Values:
            if eqn is not target:
                return walker.bind(eqn.primitive, operands, eqn.params)
            if not rest:
                primitive, params = sites.unmarked(eqn)
                known = frozenset(
                    n for n, x in enumerate(eqn.invars) if any(x is r for r in ranges)
                )
                loop = sites.Loop(primitive, tuple(params.items()), known)
                return list(self._loop(loop)(*operands))
            if eqn.primitive in _CUSTOM_RULES:
                operands = self._notice_derivative(operands)
            return self._enter(eqn, branch, rest, operands)

        return walker.interpret(code, arguments, apply)

    def _enter(
        self, eqn: JaxprEqn, branch: int, route: tuple[Turn, ...], operands: Values
    ) -> Values:
        params, bodies = eqn.params, list(finding.bodies(eqn))
        if eqn.primitive.name == "shard_map":  # its body can be traced only inside its mesh
            inside: Any = lambda *operands: tuple(self.run(bodies[0], route, *operands))
            kept = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            axes = params["newly_manual_axes"]
            return list(jax.shard_map(inside, axis_names=axes, **kept)(*operands))
        bodies[branch] = self._body(bodies[branch], route)
        if eqn.primitive is primitives.cond_p:
            return walker.bind(eqn.primitive, operands, params | {"branches": tuple(bodies)})
        if eqn.primitive is primitives.remat_p:  # it takes a jaxpr without constants
            again = jax.checkpoint(
                jaxpr_as_fun(bodies[0]),
                prevent_cse=bool(params["prevent_cse"]),
                policy=params["policy"],
            )
            return list(again(*operands))
        if eqn.primitive is primitives.linear_solve_p:
            parts = params["jaxprs"]._replace(solve=bodies[0])
            return walker.bind(eqn.primitive, operands, params | {"jaxprs": parts})
        return walker.bind(eqn.primitive, operands, params | {finding.body_key(eqn): bodies[0]})

    def _build_body(self, body: Any, route: tuple[Turn, ...]) -> Any:
        jaxpr: Jaxpr = walker.opened(body)
        return jax.make_jaxpr(partial(self.run, body, route))(*(var.aval for var in jaxpr.invars))

    def _build_loop(self, loop: sites.Loop) -> Callable[..., Any]:
        rebuild = self._scan if loop.primitive is primitives.scan_p else self._while
        return jax.jit(lambda *operands: rebuild(loop, list(operands)), inline=True)

    def _scan(self, loop: sites.Loop, operands: Values) -> Values:
        params = loop.params
        consts, carry, xs = walker.scan_operands(operands, params)

        def iterate(counted: Any, x: Values) -> Any:
            step, old = counted
            outputs = jaxpr_as_fun(params["jaxpr"])(*consts, *old, *x)
            new, y = outputs[: len(old)], outputs[len(old) :]
            self._tap(new, step, True, params["length"])
            return (step + 1, new), y

        # Made anew in here, a range is still known for one when the loop is buffered.
        numbered = enumerate(xs, len(operands) - len(xs))
        xs = [lax.iota(x.dtype, len(x)) if n in loop.ranges else x for n, x in numbered]
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        (_, carry), ys = lax.scan(iterate, (jnp.int32(0), carry), xs, **options)
        return [*carry, *ys]

    def _while(self, loop: sites.Loop, operands: Values) -> Values:
        """The body runs in an inner loop with nothing of ours but a count.

        On CPU, XLA may compile a loop as one kernel, which rounds differently, but not with a
        callback or a tape in it. A scan cannot be split so, for it must stay
        differentiable.
        """
        params = loop.params
        for_test, for_body, carry = walker.while_operands(operands, params)

        def test(carry: Values) -> Any:
            return jaxpr_as_fun(params["cond_jaxpr"])(*for_test, *carry)[0]

        def iterate(counted: Any) -> Any:
            going, step, old = counted
            new = jaxpr_as_fun(params["body_jaxpr"])(*for_body, *old)
            new = walker.where_going(going, new, old)
            return test(new), step + 1, new

        def unfinished(counted: Any) -> Any:
            return jnp.any(counted[0])

        def up_to_a_row(counted: Any) -> Any:
            last = counted[1] + -counted[1] % self._every
            after = lax.while_loop(lambda c: unfinished(c) & (c[1] <= last), iterate, counted)
            # Under an outer vmap, this leaves out the lanes that had finished.
            self._tap(after[2], after[1] - 1, unfinished(counted), None)
            return after

        return list(lax.while_loop(unfinished, up_to_a_row, (test(carry), jnp.int32(0), carry))[2])


def _derivative_alarm(name: str) -> Callable[[Values], Values]:
    """The identity, with a warning if it is differentiated."""
    warn = notices.Once()

    @jax.custom_jvp
    def identity(values: Values) -> Values:
        return values

    def differentiate(primals: Any, tangents: Any) -> Any:
        warn(
            "derivative",
            f"the loop of {name} has a derivative rule of its own, which runs in its place and "
            "records nothing. Put watch outermost: watch(jax.grad(fn)), not jax.grad(watch(fn)).",
        )
        return primals[0], tangents[0]

    identity.defjvp(differentiate, symbolic_zeros=True)
    return identity
