"""Finds the calls that record inside a loop, and chooses those to buffer."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing import jax_internals
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import CALLS, Code, Params, ScanForm
from monitor_client.tracing.walker import LOOPS, Loop, marked_p, unmarked


class _Use(NamedTuple):
    site: CallSite
    lines: int
    reachable: bool


def call_sites(code: Code | JaxprEqn) -> Iterator[CallSite]:
    return (eqn.params["site"] for eqn in effectful(code) if eqn.primitive is emit_p)


def records(code: Code | JaxprEqn) -> bool:
    return any(call_sites(code))


def has_marked_loop(code: Code) -> bool:
    return any(eqn.primitive is marked_p for eqn in effectful(code))


def is_innermost(loop: Loop) -> bool:
    """Whether no other loop inside it has effects."""
    inside = (eqn for jaxpr in jax_internals.inner_jaxprs(loop.params) for eqn in effectful(jaxpr))
    return not any(unmarked(eqn)[0] in LOOPS for eqn in inside)


def bursts(loop: Loop, largest: int, in_inner_loops: bool) -> dict[CallSite, int]:
    """The call sites to buffer, each with the most lines it can write between two iterations.

    Those lines take no more than ``largest`` bytes.
    """
    entered = (*CALLS, primitives.cond_p, *(LOOPS if in_inner_loops else ()))
    lines: Counter[CallSite] = Counter()
    by_name: dict[tuple[bool, str], list[_Use]] = {}
    for use in _uses(loop.primitive, loop.params, 1, entered):
        lines[use.site] += use.lines
        by_name.setdefault(use.site.key, []).append(use)

    def bufferable(found: list[_Use]) -> bool:
        """Calls under one name must keep their order, unless they make different series."""
        sites = {use.site for use in found}
        series = [each for site in sites for each in _series(site)]
        apart = len(set(series)) == len(series) and all(site.kind == "rows" for site in sites)
        small = all(lines[s] * s.words * WORD_BYTES <= largest for s in sites)
        return small and (apart or len(sites) == 1) and all(use.reachable for use in found)

    chosen = {key for key, found in by_name.items() if bufferable(found)}
    return {site: count for site, count in lines.items() if count and site.key in chosen}


def _series(site: CallSite) -> list[object]:
    return [slot.path for slot in site.slots] if site.keys else [site.series]


def _uses(
    primitive: Primitive, params: Params, times: int, entered: tuple[Primitive, ...]
) -> Iterator[_Use]:
    """``entered`` are the primitives through which a buffer reaches further in, if it gets here."""
    if primitive is primitives.scan_p:
        form = ScanForm.of(params)
        times *= form.unroll + form.left_over
    for jaxpr in jax_internals.inner_jaxprs(params):
        for eqn in jaxpr.eqns:
            if eqn.primitive is emit_p:
                yield _Use(eqn.params["site"], times * eqn.invars[2].aval.size, bool(entered))  # type: ignore[attr-defined]
            elif eqn.effects:
                reached = unmarked(eqn)[0] in entered and is_plain(eqn)
                yield from _uses(*unmarked(eqn), times, entered if reached else ())


def is_plain(eqn: JaxprEqn) -> bool:
    """False if it takes a mutable reference."""
    return all(isinstance(var.aval, ShapedArray) for var in eqn.invars)


def effectful(code: Code | JaxprEqn, in_loops: bool = True) -> Iterator[JaxprEqn]:
    """The equations with effects, at any depth."""
    for eqn in [code] if isinstance(code, JaxprEqn) else code.eqns:
        if eqn.effects:
            yield eqn
            primitive, params = unmarked(eqn)
            if in_loops or primitive not in LOOPS:
                for jaxpr in jax_internals.inner_jaxprs(params):
                    yield from effectful(jaxpr, in_loops)
