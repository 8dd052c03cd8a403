"""This module rebuilds a function with a call to record at the end of one loop's body."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from monitor_client import notices
from monitor_client.tracing.loops import Loop
from monitor_client.tracing.versions import CUSTOM_DERIVATIVES, ScanForm, Values
from monitor_client.tracing.walker import REMEMBERED, Walker
from monitor_client.watching.locating import Turn

Tap = Callable[[Values, Any, Any, int | None], None]
"""Takes the carry, the step, whether the iteration counts, and the loop's length."""

_Route = tuple[Turn, ...]


class _Counted(NamedTuple):
    going: Any
    step: jax.Array
    carry: Values


class Tapper(Walker[_Route]):
    """Follows a route down to the loop, and leaves all that it passes as it is."""

    def __init__(self, tap: Tap, every: Any, name: str) -> None:
        self._tapped = lru_cache(REMEMBERED)(_TappedLoop(tap, every).build)
        self._notice_derivative = _derivative_alarm(name)

    def equation(
        self, eqn: JaxprEqn, operands: Values, route: _Route, ranges: frozenset[Var]
    ) -> tuple[Values, _Route]:
        (target, branch), rest = route[0], route[1:]
        if eqn is not target:
            return self.operation(eqn, operands, route)
        if loop := Loop.of(eqn, ranges):
            return list(self._tapped(loop)(*operands)), route
        if eqn.primitive in CUSTOM_DERIVATIVES:
            operands = self._notice_derivative(operands)
        return self.in_place(eqn, branch, operands, rest), route


class _TappedLoop(Walker[jax.Array]):
    """Rebuilds the loop itself. Its state is the number of the iteration."""

    def __init__(self, tap: Tap, every: Any) -> None:
        self._tap = tap
        self._every = every

    def build(self, loop: Loop) -> Callable[..., Any]:
        return jax.jit(lambda *operands: self.loop(loop, operands, jnp.int32(0))[0], inline=True)

    def enters(self, eqn: JaxprEqn) -> bool:
        return False

    def scan_step(
        self, form: ScanForm, consts: Values, carry: Values, x: Values, step: jax.Array
    ) -> tuple[Values, Values, jax.Array]:
        carry, y, step = super().scan_step(form, consts, carry, x, step)
        self._tap(carry, step, True, form.length)
        return carry, y, step + 1

    def repeat(
        self,
        loop: Loop,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, jax.Array], tuple[Any, jax.Array]],
        tested: tuple[Any, Values],
        step: jax.Array,
    ) -> tuple[Any, jax.Array]:
        """The body runs in an inner loop with nothing of ours but a count.

        On CPU, XLA may compile a loop as one kernel, which rounds differently, but not with a
        callback or a tape in it. A scan cannot be split so, for it must stay differentiable.
        """

        def counting(at: _Counted) -> _Counted:
            (going, carry), step = iterate((at.going, at.carry), at.step)
            return _Counted(going, step + 1, carry)

        def going_on(at: _Counted) -> Any:
            return unfinished((at.going, at.carry))

        def up_to_a_row(at: _Counted) -> _Counted:
            last = at.step + -at.step % self._every
            after = lax.while_loop(lambda at: going_on(at) & (at.step <= last), counting, at)
            # Under an outer vmap, this leaves out the lanes that had finished.
            self._tap(after.carry, after.step - 1, going_on(at), None)
            return after

        first = _Counted(tested[0], step, tested[1])
        going, step, carry = lax.while_loop(going_on, up_to_a_row, first)
        return (going, carry), step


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
