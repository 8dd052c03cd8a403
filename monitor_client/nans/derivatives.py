"""This module tells an operation that the user wrote from one that differentiation added.

JAX gives both the same source line. And it computes part of a derivative in the forward pass, such
as ``0.5 / sqrt(x)``, where the result stays harmless until the backward pass uses it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from monitor_client.nans.following import Hop, Level, Trail
from monitor_client.tracing import sources, versions
from monitor_client.tracing.loops import unmarked
from monitor_client.tracing.versions import Code

_STEEP = ("sqrt", "rsqrt", "cbrt", "log", "log1p", "pow", "acos", "asin", "acosh", "atanh", "atan2")
_STEEP_TOO = ("div", "integer_pow")
"""Those whose derivative can be infinite. Of several in one call, the first is the likeliest."""
_IN_RULES = {"div", "pow", "rsqrt", "integer_pow", "log", "mul"}
_KEEPING_ZEROS = {"mul", "div", "neg", "convert_element_type", "broadcast_in_dim", "reshape"}
_FURTHEST_WHERE = 8


def is_of_a_derivative(trail: Trail) -> bool:
    """Of the operation in which the trail began."""
    *later, origin = trail.hops
    if sources.is_backward(origin.eqns):
        return True
    if not sources.is_differentiated(origin.eqns) or origin.eqn.primitive.name not in _IN_RULES:
        return False
    site, eqns = sources.site_of(origin.eqns), versions.opened(origin.levels[-1].code).eqns
    before = eqns[: [eqn is origin.eqn for eqn in eqns].index(True)]
    steep = (eqn for eqn in before if eqn.primitive.name in _STEEP + _STEEP_TOO)
    if not any(sources.site_of([*origin.eqns[:-1], eqn]) == site for eqn in steep):
        return False
    # What the user wrote is used by their next operation, and a derivative by the backward pass.
    for hop in reversed(later):
        if sources.is_backward(hop.eqns):
            return True
        if sources.site_of(hop.eqns) != site:
            break
    return origin.eqn.primitive.name == "div" and origin.operands[0] == 0.5


def differentiated(trail: Trail) -> str | None:
    """The operation whose derivative the trail began in."""
    origin = trail.hops[-1]
    site = sources.site_of(origin.eqns)
    names = {
        eqns[-1].primitive.name
        for eqns in _all(trail.code, [])
        if eqns[-1].primitive.name in _STEEP + _STEEP_TOO
        and eqns[-1] is not origin.eqn
        and not sources.is_backward(eqns)
        and sources.site_of(eqns) == site
    }
    return next((name for name in _STEEP + _STEEP_TOO if name in names), None)


def leaks_through_where(hop: Hop) -> bool:
    """Whether the zero gradient of an untaken branch met a NaN or an infinity here."""
    if hop.eqn.primitive.name not in ("mul", "div") or not sources.is_backward(hop.eqns):
        return False
    zeros = (atom for atom, value in zip(hop.eqn.invars, hop.operands, strict=True) if value == 0)
    return any(_comes_from_where(hop.levels, atom, _FURTHEST_WHERE) for atom in zeros)


def _comes_from_where(levels: Sequence[Level], atom: Any, reach: int) -> bool:
    if isinstance(atom, Literal) or not reach:
        return False
    jaxpr, around = versions.opened(levels[-1].code), [level.eqn for level in levels[:-1]]
    if atom in jaxpr.invars:
        if not around or around[-1].primitive not in versions.CALLS:
            return False
        return _comes_from_where(levels[:-1], around[-1].invars[jaxpr.invars.index(atom)], reach)
    for eqn in (eqn for eqn in jaxpr.eqns if atom in eqn.outvars):
        if not sources.is_backward([*around, eqn]):
            return False
        if eqn.primitive.name == "select_n" or eqn.params.get("name") == "_where":
            return True
        if eqn.primitive.name in _KEEPING_ZEROS:
            return any(_comes_from_where(levels, each, reach - 1) for each in eqn.invars)
    return False


def _all(code: Code, around: list[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    for eqn in versions.opened(code).eqns:
        yield [*around, eqn]
        for inner in versions.inner_jaxprs(unmarked(eqn)[1]):
            yield from _all(inner, [*around, eqn])
