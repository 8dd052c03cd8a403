"""Tracing a user's function, and running the result with changes: what the rewriters share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

from monitor_client.tracing.arguments import is_tracer

Values = list[Any]

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_TRACED = object()


def trace(thunk: Callable[[], Any]) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The jaxpr of the traced leaves of a result, and how to put them back among the others."""
    kept: list[Any] = []

    def traced_leaves() -> list[Any]:
        leaves, tree = jax.tree.flatten(thunk())
        kept.extend((tree, *(_TRACED if is_tracer(leaf) else leaf for leaf in leaves)))
        return [leaf for leaf in leaves if is_tracer(leaf)]

    def rebuild(values: Sequence[Any]) -> Any:
        (tree, *leaves), rest = kept, iter(values)
        return tree.unflatten([next(rest) if leaf is _TRACED else leaf for leaf in leaves])

    return jax.make_jaxpr(traced_leaves)(), rebuild


def opened(code: Jaxpr | ClosedJaxpr) -> Any:
    return getattr(code, "jaxpr", code)


def interpret(
    code: Jaxpr | ClosedJaxpr, arguments: Sequence[Any], apply: Callable[[JaxprEqn, Values], Values]
) -> Values:
    jaxpr, consts = opened(code), getattr(code, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> Values:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Values:
    outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(outputs) if primitive.multiple_results else [outputs]


def while_operands(operands: Sequence[Any], params: dict[str, Any]) -> list[Values]:
    """The constants of the test, those of the body, and the carry."""
    return _split(operands, params["cond_nconsts"], params["body_nconsts"])


def scan_operands(operands: Sequence[Any], params: dict[str, Any]) -> list[Values]:
    """The constants, the carry and the xs."""
    if "num_consts" in params:  # as in JAX 0.10
        return _split(operands, params["num_consts"], params["num_carry"])
    consts, carries, _ = params["ft_in"].unpack()
    return _split(operands, len(list(consts)), len(list(carries)))


def where_going(going: Any, new: Values, old: Values) -> Values:
    """A ``while``'s next carry. Under ``vmap``, a lane that has finished keeps its old one."""
    if not np.ndim(going):
        return new
    pairs, lanes = zip(new, old, strict=True), range(going.ndim)
    return [lax.select(lax.broadcast_in_dim(going, np.shape(a), lanes), a, b) for a, b in pairs]


def _split(values: Sequence[Any], *sizes: int) -> list[Values]:
    bounds = [0, *np.cumsum(sizes), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]
