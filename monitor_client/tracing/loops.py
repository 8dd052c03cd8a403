"""This module describes a ``scan`` or a ``while`` apart from its operands.

``buffered`` marks a loop by putting ``marked_p`` in place of its primitive, and gives that its
rules. Code that reads a jaxpr must see through the mark, and does so with ``unmarked``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var, primitives

from monitor_client.tracing import versions
from monitor_client.tracing.versions import Code, Params, ScanForm, Values, WhileForm

LOOPS = (primitives.scan_p, primitives.while_p)

marked_p = Primitive("jax_monitor_buffered")
marked_p.multiple_results = True


@dataclass(frozen=True)
class Loop:
    """It can be hashed, so that code which is built for a loop can be found again."""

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
            return versions.scan_operands(operands, self.params)[1]
        return versions.while_operands(operands, self.params)[2]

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
    eqns = versions.opened(code).eqns
    made = (eqn.outvars[0] for eqn in eqns if eqn.primitive is primitives.iota_p)
    return frozenset(var for var in made if var.aval.ndim == 1 and var.aval.dtype.kind == "i")
