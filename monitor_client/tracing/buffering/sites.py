"""Finding the calls that record inside a loop, and choosing those to buffer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from jax.core import ShapedArray
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    jaxprs_in_params,
    primitives,
)

from monitor_client.protocol.limits import KIB
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing.primitives.emit import emit_p

loop_p = Primitive("jax_monitor_buffered")
loop_p.multiple_results = True

LOOPS = (primitives.scan_p, primitives.while_p)
CALLS = (
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.remat_p,
    primitives.custom_jvp_call_p,
    primitives.custom_vjp_call_p,
)
"""Once nothing more will be differentiated, each of these just runs its one jaxpr."""

# Copying this much takes as long as a callback, so buffering it would save nothing.
_LARGEST_BYTES = 256 * KIB


@dataclass(frozen=True)
class Loop:
    """A ``scan`` or a ``while``, without its operands."""

    primitive: Primitive
    items: tuple[tuple[str, Any], ...]
    ranges: frozenset[int]
    """The positions of the operands that are known to be 0, 1, 2 and so on."""

    @classmethod
    def of(cls, eqn: JaxprEqn, ranges: set[Var]) -> "Loop | None":
        """None unless ``eqn`` is a loop that records, over ordinary arrays."""
        if eqn.primitive is loop_p:
            return cast("Loop", eqn.params["loop"])
        if eqn.primitive not in LOOPS or not records(eqn) or not _is_plain(eqn):
            return None
        positions = (
            n for n, var in enumerate(eqn.invars) if isinstance(var, Var) and var in ranges
        )
        return cls(eqn.primitive, tuple(eqn.params.items()), frozenset(positions))

    @property
    def innermost(self) -> bool:
        """Whether no other loop inside it has effects."""
        inside = (eqn for jaxpr in jaxprs_in_params(self.params) for eqn in _effectful(jaxpr))
        return not any(unmarked(eqn)[0] in LOOPS for eqn in inside)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    def plain(self, *operands: Any) -> Any:
        return self.primitive.bind(*operands, **self.params)


class _Use(NamedTuple):
    site: CallSite
    lines: int
    reachable: bool


def unmarked(eqn: JaxprEqn) -> tuple[Primitive, dict[str, Any]]:
    if eqn.primitive is loop_p:
        return eqn.params["loop"].primitive, eqn.params["loop"].params
    return eqn.primitive, eqn.params


def call_sites(code: Jaxpr | ClosedJaxpr | JaxprEqn) -> Iterator[CallSite]:
    return (eqn.params["site"] for eqn in _effectful(code) if eqn.primitive is emit_p)


def records(code: Jaxpr | ClosedJaxpr | JaxprEqn) -> bool:
    return any(call_sites(code))


def ranges(jaxpr: Jaxpr) -> set[Var]:
    """The variables that hold a ``jnp.arange(n)``."""
    made = (eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is primitives.iota_p)
    return {var for var in made if var.aval.ndim == 1 and var.aval.dtype.kind == "i"}  # type: ignore[attr-defined]


def has_marked_loop(code: ClosedJaxpr) -> bool:
    return any(eqn.primitive is loop_p for eqn in _effectful(code))


def unrolling(params: dict[str, Any]) -> tuple[int, int, int]:
    """A scan's trips, its steps in each trip, and the steps left over."""
    length, unroll = params["length"], params["unroll"]
    return (length // unroll, unroll, length % unroll) if unroll else (0, 0, length)


def bursts(loop: Loop) -> dict[CallSite, int]:
    """The call sites to buffer, each with the most lines it can write between two iterations."""
    lines: Counter[CallSite] = Counter()
    by_name: dict[tuple[bool, str], list[_Use]] = {}
    for use in _uses(loop.primitive, loop.params, 1, True):
        lines[use.site] += use.lines
        by_name.setdefault(use.site.key, []).append(use)

    def bufferable(found: list[_Use]) -> bool:
        """Calls under one name must keep their order, unless they make different series."""
        call_sites = {use.site for use in found}
        apart = len({site.series for site in call_sites if site.kind == "rows"}) == len(call_sites)
        small = all(lines[s] * s.words * WORD_BYTES <= _LARGEST_BYTES for s in call_sites)
        return small and (apart or len(call_sites) == 1) and all(use.reachable for use in found)

    chosen = {key for key, found in by_name.items() if bufferable(found)}
    return {site: count for site, count in lines.items() if count and site.key in chosen}


def _uses(
    primitive: Primitive, params: dict[str, Any], times: int, reachable: bool
) -> Iterator[_Use]:
    if primitive is primitives.scan_p:
        times *= sum(unrolling(params)[1:])
    reachable = reachable and primitive in (*LOOPS, *CALLS, primitives.cond_p)
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            if eqn.primitive is emit_p:
                yield _Use(eqn.params["site"], times * eqn.invars[2].aval.size, reachable)  # type: ignore[attr-defined]
            elif eqn.effects:
                yield from _uses(*unmarked(eqn), times, reachable and _is_plain(eqn))


def _is_plain(eqn: JaxprEqn) -> bool:
    """False if it takes a mutable reference."""
    return all(isinstance(var.aval, ShapedArray) for var in eqn.invars)


def _effectful(code: Jaxpr | ClosedJaxpr | JaxprEqn) -> Iterator[JaxprEqn]:
    for eqn in [code] if isinstance(code, JaxprEqn) else code.eqns:
        if eqn.effects:
            yield eqn
            for jaxpr in jaxprs_in_params(unmarked(eqn)[1]):
                yield from _effectful(jaxpr)
