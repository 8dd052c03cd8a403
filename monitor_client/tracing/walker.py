"""The walker runs a jaxpr one equation at a time, so that a subclass can change what it does.

It carries a state, any pytree, through every equation in the order in which they run. To do so it
rebuilds each ``scan``, ``while`` and ``cond`` with the state in it, and inlines calls. Left as it
is, it computes what the jaxpr does. A rewriter overrides only the methods that concern it:

>>> import jax, jax.numpy as jnp
>>> class Sines(Walker):
...     def operation(self, eqn, operands, count):
...         return super().operation(eqn, operands, count + (eqn.primitive.name == "sin"))
>>> code = jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x))(1.0)
>>> outputs, count = Sines().run(code, 0, 1.0)
>>> int(count)
5

Inlining drops ``checkpoint`` and custom derivatives. A rewriter whose result may yet be
differentiated goes into those with ``in_place`` instead.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from monitor_client.tracing import loops, versions
from monitor_client.tracing.loops import Loop
from monitor_client.tracing.versions import Code, ScanForm, Values, WhileForm

REMEMBERED = 32
"""How much rebuilt code a walker keeps. JAX finds compiled code by the identity of a jaxpr."""

_State = TypeVar("_State")


class Walker(Generic[_State]):
    """Each method that takes a state returns its outputs, and the state that follows."""

    def run(self, code: Code, state: _State, *arguments: Any) -> tuple[Values, _State]:
        jaxpr, ranges = versions.opened(code), loops.ranges_in(code)
        given = [*versions.constants(code), *arguments]
        values = dict(zip(versions.inputs(code), given, strict=True))

        def read(atoms: Sequence[Any]) -> Values:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            with versions.context_of(eqn):
                outputs, state = self.equation(eqn, read(eqn.invars), state, ranges)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars), state

    def enters(self, eqn: JaxprEqn) -> bool:
        """Whether to go inside ``eqn``, if it is a loop, a ``cond`` or a call."""
        return True

    def equation(
        self, eqn: JaxprEqn, operands: Values, state: _State, ranges: frozenset[Var]
    ) -> tuple[Values, _State]:
        if self.enters(eqn):
            if loop := Loop.of(eqn, ranges):
                return self.loop(loop, operands, state)
            if eqn.primitive is primitives.cond_p:
                branches = [partial(self.run, branch) for branch in versions.bodies(eqn)]
                return lax.switch(operands[0], branches, state, *operands[1:])  # type: ignore[no-any-return]
            if eqn.primitive in versions.CALLS:
                return self.run(versions.bodies(eqn)[0], state, *operands)
        return self.operation(eqn, operands, state)

    def operation(self, eqn: JaxprEqn, operands: Values, state: _State) -> tuple[Values, _State]:
        """Runs an equation that is not entered, as it stands."""
        return versions.bind(eqn.primitive, operands, eqn.params), state

    def loop(self, loop: Loop, operands: Sequence[Any], state: _State) -> tuple[Values, _State]:
        return (self.scan if loop.is_scan else self.while_loop)(loop, list(operands), state)

    def scan(self, loop: Loop, operands: Values, state: _State) -> tuple[Values, _State]:
        form = ScanForm.of(loop.params)
        consts, carry, xs = versions.scan_operands(operands, loop.params)

        def step(before: tuple[_State, Values], x: Values) -> Any:
            carry, y, state = self.scan_step(form, consts, before[1], x, before[0])
            return (state, carry), y

        xs = loop.with_fresh_ranges(operands, len(operands) - len(xs))
        (state, carry), ys = lax.scan(
            step, (state, carry), xs, form.length, form.reverse, form.unroll
        )
        return [*carry, *ys], state

    def scan_step(
        self, form: ScanForm, consts: Values, carry: Values, x: Values, state: _State
    ) -> tuple[Values, Values, _State]:
        """Runs a scan's body once. Returns the next carry, its part of the ys, and the state."""
        outputs, state = self.run(form.body, state, *consts, *carry, *x)
        return outputs[: len(carry)], outputs[len(carry) :], state

    def while_loop(self, loop: Loop, operands: Values, state: _State) -> tuple[Values, _State]:
        """The test moves to the end of the body, since only there can it change the state."""
        form = WhileForm.of(loop.params)
        for_test, for_body, carry = versions.while_operands(operands, loop.params)

        def test(carry: Values, state: _State) -> tuple[tuple[Any, Values], _State]:
            (going,), state = self.run(form.test, state, *for_test, *carry)
            return (going, carry), state

        def iterate(tested: tuple[Any, Values], state: _State) -> tuple[Any, _State]:
            going, old = tested
            new, state = self.run(form.body, state, *for_body, *old)
            return test(where_going(going, new, old), state)

        unfinished = lambda tested: jnp.any(tested[0])
        (_, carry), state = self.repeat(loop, unfinished, iterate, *test(carry, state))
        return carry, state

    def repeat(
        self,
        loop: Loop,
        unfinished: Callable[[Any], Any],
        iterate: Callable[[Any, _State], tuple[Any, _State]],
        tested: tuple[Any, Values],
        state: _State,
    ) -> tuple[Any, _State]:
        """Drives a ``while``. ``tested`` is the result of its test, and then its carry."""
        return lax.while_loop(
            lambda at: unfinished(at[0]), lambda at: iterate(*at), (tested, state)
        )

    def in_place(self, eqn: JaxprEqn, index: int, operands: Values, state: _State) -> Values:
        """Runs ``eqn`` as it stands, but for a walk through one of its ``versions.bodies``.

        No value can be added to such an equation. So ``state`` must be static and hashable, and
        what becomes of it inside is lost.
        """
        body = versions.bodies(eqn)[index]
        if versions.is_shard_map(eqn):  # its body can be traced only inside its mesh
            return versions.shard_map_like(eqn, partial(self._outputs, body, state), operands)
        return versions.bind_with_body(eqn, index, self._retraced(body, state), operands)

    @cached_property
    def _retraced(self) -> Callable[[Code, _State], Any]:
        def retrace(body: Code, state: _State) -> Any:
            avals = (var.aval for var in versions.opened(body).invars)
            return jax.make_jaxpr(partial(self._outputs, body, state))(*avals)

        return lru_cache(REMEMBERED)(retrace)

    def _outputs(self, code: Code, state: _State, *arguments: Any) -> Values:
        return self.run(code, state, *arguments)[0]


def where_going(going: Any, new: Values, old: Values) -> Values:
    """A ``while``'s next carry. Under ``vmap``, a lane that has finished keeps its old one."""
    if not np.ndim(going):
        return new
    pairs, lanes = zip(new, old, strict=True), range(going.ndim)
    return [lax.select(lax.broadcast_in_dim(going, np.shape(a), lanes), a, b) for a, b in pairs]
