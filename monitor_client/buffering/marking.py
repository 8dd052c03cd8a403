"""This module marks the loops that record, so that they are rewritten when they are compiled.

A marked loop is one primitive that stands for a ``scan`` or a ``while``. Waiting for the lowering
lets transformations from outside still see the loop that the user wrote: ``vmap`` batches and
marks it again, and differentiation unmarks it, since the rewritten loop has no reverse mode.
"""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from monitor_client.buffering import rewriting
from monitor_client.tracing import loops, sites, staging, versions
from monitor_client.tracing.callbacks import Target
from monitor_client.tracing.loops import Loop, marked_p
from monitor_client.tracing.versions import Code

_COMPILED_LOOPS = 256


# JAX finds compiled code by the identity of a jaxpr, so marking one must always give the same.
_marked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def mark(code: Code) -> Any:
    """``code``, with its outermost recording loops marked."""
    if not sites.records(code):
        return code
    if code not in _marked:
        changed = _mark_open(code) if versions.is_open(code) else versions.with_opened(code, mark)
        # None, since a value that is its own key would never be freed.
        _marked[code] = None if changed is code else changed
    return _marked[code] or code


def _mark_open(jaxpr: Jaxpr) -> Any:
    ranges = loops.ranges_in(jaxpr)
    eqns = [_mark_equation(eqn, ranges) for eqn in jaxpr.eqns]
    same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if same else jaxpr.replace(eqns=eqns)


def _mark_equation(eqn: JaxprEqn, ranges: frozenset[Var]) -> Any:
    if Loop.of(eqn) and sites.records(eqn) and sites.is_plain(eqn):
        return loops.marked(eqn, ranges)
    params = versions.with_inner_code(eqn.params, mark)
    return eqn if params is eqn.params else eqn.replace(params=params)


@functools.lru_cache(_COMPILED_LOOPS)
def _compiled(loop: Loop) -> Any:
    return jax.jit(lambda *operands: marked_p.bind(*operands, loop=loop))


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], loop: Loop) -> tuple[Any, Any]:
    def batched() -> Any:
        fresh = loop.with_fresh_ranges(operands)
        return versions.batch(loop.primitive, axis, fresh, dims, loop.params)

    jaxpr, rebuild = staging.trace(batched)
    outputs, output_dims = rebuild(jaxpr_as_fun(mark(jaxpr))())
    return outputs, output_dims


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], loop: Loop) -> Any:
    return versions.jvp(loop.primitive, primals, tangents, loop.params)


def _lower(ctx: Any, *operands: Any, loop: Loop) -> Any:
    program = functools.partial(rewriting.run, Target.of(ctx), loop)
    return mlir.lower_fun(program, multiple_results=True)(ctx, *operands)


marked_p.def_impl(lambda *operands, loop: _compiled(loop)(*operands))
marked_p.def_effectful_abstract_eval(
    lambda *avals, loop: loop.primitive.abstract_eval(*avals, **loop.params)
)
batching.fancy_primitive_batchers[marked_p] = _batch
ad.primitive_jvps[marked_p] = _jvp
mlir.register_lowering(marked_p, _lower, cacheable=False)
