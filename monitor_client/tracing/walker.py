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
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from monitor_client.tracing import jax_internals
from monitor_client.tracing.jax_internals import Code, Params, ScanForm, Values, WhileForm

LOOPS = (primitives.scan_p, primitives.while_p)

marked_p = Primitive("jax_monitor_buffered")
"""``buffered`` puts it in place of a loop's primitive. ``unmarked`` sees through it."""
marked_p.multiple_results = True

REMEMBERED = 32
"""How much rebuilt code a walker keeps. JAX finds compiled code by the identity of a jaxpr."""

_State = TypeVar("_State")


@dataclass(frozen=True)
class Loop:
    """A ``scan`` or a ``while`` apart from its operands. It is hashable, so caches can use it."""

    primitive: Primitive
    items: tuple[tuple[str, Any], ...]
    ranges: frozenset[int]
    """The positions of the operands that are known to be 0, 1, 2 and so on."""

    @classmethod
    def of(cls, eqn: JaxprEqn, ranges: frozenset[Var] = frozenset()) -> Self | None:
        """None unless ``eqn`` is a loop. ``ranges`` are those of the jaxpr that holds it."""
        primitive, params = unmarked(eqn)
        if primitive not in LOOPS:
            return None
        known = eqn.params["loop"].ranges if eqn.primitive is marked_p else frozenset()
        found = (n for n, var in enumerate(eqn.invars) if isinstance(var, Var) and var in ranges)
        return cls(primitive, tuple(params.items()), known.union(found))

    @property
    def params(self) -> Params:
        return dict(self.items)

    @property
    def is_scan(self) -> bool:
        return self.primitive is primitives.scan_p

    @property
    def length(self) -> int | None:
        return ScanForm.of(self.params).length if self.is_scan else None

    @property
    def body(self) -> Any:
        return (ScanForm if self.is_scan else WhileForm).of(self.params).body

    def carry(self, operands: Sequence[Any]) -> Values:
        if self.is_scan:
            return jax_internals.scan_operands(operands, self.params)[1]
        return jax_internals.while_operands(operands, self.params)[2]

    def with_fresh_ranges(self, operands: Sequence[Any], first: int = 0) -> Values:
        """``operands`` from position ``first`` on, with their ranges made anew.

        A jaxpr that is being traced then shows that they are ranges, as the original did.
        """
        numbered = enumerate(operands[first:], first)
        return [lax.iota(x.dtype, len(x)) if n in self.ranges else x for n, x in numbered]

    def plain(self, *operands: Any) -> Values:
        """Runs the loop as the user wrote it."""
        return list(self.primitive.bind(*operands, **self.params))


def marked(eqn: JaxprEqn, ranges: frozenset[Var]) -> Any:
    """``eqn`` with the mark, if it is a loop."""
    loop = Loop.of(eqn, ranges)
    return eqn.replace(primitive=marked_p, params={"loop": loop}) if loop else eqn


def unmarked(eqn: JaxprEqn) -> tuple[Primitive, Params]:
    if eqn.primitive is marked_p:
        return eqn.params["loop"].primitive, eqn.params["loop"].params
    return eqn.primitive, eqn.params


def ranges_in(code: Code) -> frozenset[Var]:
    """The variables that hold a ``jnp.arange(n)``."""
    eqns = jax_internals.opened(code).eqns
    made = (eqn.outvars[0] for eqn in eqns if eqn.primitive is primitives.iota_p)
    return frozenset(var for var in made if var.aval.ndim == 1 and var.aval.dtype.kind == "i")


class Walker(Generic[_State]):
    """Each method that takes a state returns its outputs, and the state that follows."""

    def run(self, code: Code, state: _State, *arguments: Any) -> tuple[Values, _State]:
        jaxpr, ranges = jax_internals.opened(code), ranges_in(code)
        given = [*jax_internals.constants(code), *arguments]
        values = dict(zip(jax_internals.inputs(code), given, strict=True))

        def read(atoms: Sequence[Any]) -> Values:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            with jax_internals.context_of(eqn):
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
                branches = [partial(self.run, branch) for branch in jax_internals.bodies(eqn)]
                return lax.switch(operands[0], branches, state, *operands[1:])  # type: ignore[no-any-return]
            if eqn.primitive in jax_internals.CALLS:
                return self.run(jax_internals.bodies(eqn)[0], state, *operands)
        return self.operation(eqn, operands, state)

    def operation(self, eqn: JaxprEqn, operands: Values, state: _State) -> tuple[Values, _State]:
        """Runs an equation that is not entered, as it stands."""
        return jax_internals.bind(eqn.primitive, operands, eqn.params), state

    def loop(self, loop: Loop, operands: Sequence[Any], state: _State) -> tuple[Values, _State]:
        return (self.scan if loop.is_scan else self.while_loop)(loop, list(operands), state)

    def scan(self, loop: Loop, operands: Values, state: _State) -> tuple[Values, _State]:
        form = ScanForm.of(loop.params)
        consts, carry, xs = jax_internals.scan_operands(operands, loop.params)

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
        for_test, for_body, carry = jax_internals.while_operands(operands, loop.params)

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
        """Runs ``eqn`` as it stands, but for a walk through one of its ``jax_internals.bodies``.

        No value can be added to such an equation. So ``state`` must be static and hashable, and
        what becomes of it inside is lost.
        """
        body = jax_internals.bodies(eqn)[index]
        if jax_internals.is_shard_map(eqn):  # its body can be traced only inside its mesh
            return jax_internals.shard_map_like(eqn, partial(self._outputs, body, state), operands)
        return jax_internals.bind_with_body(eqn, index, self._retraced(body, state), operands)

    @cached_property
    def _retraced(self) -> Callable[[Code, _State], Any]:
        def retrace(body: Code, state: _State) -> Any:
            avals = (var.aval for var in jax_internals.opened(body).invars)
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
