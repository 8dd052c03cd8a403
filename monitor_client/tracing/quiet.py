"""This module hides our callbacks from JAX's dispatch, which is slow for code with any effect.

Such a function is dispatched in Python, at a cost for each array that goes in or out, whether or
not a callback fires. But an effect is also what keeps a call from being removed as dead code. So
the code keeps its effect while it is traced and transformed, in a ``quiet_p``. It loses it only
when JAX removes dead code for the compiler, and only if one of its outputs is needed anyway.

``jax.effects_barrier`` does not wait for such a program, so ``barrier`` does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import ad, batching, mlir

from monitor_client.tracing import barrier, sites, staging, versions
from monitor_client.tracing.versions import Values, quiet_p

_silent_p = Primitive("jax_monitor_silent")
_silent_p.multiple_results = True


def run(thunk: Callable[[], Any]) -> Any:
    """``thunk()``, which returns arrays, and quietly if that is safe and of any use."""
    if versions.is_in_loop() or not staging.is_staged():
        return thunk()
    return _quietly(jax.jit(thunk))


def _quietly(call_jit: Callable[[], Any]) -> Any:
    code, rebuild = staging.trace(call_jit)
    return rebuild(jaxpr_as_fun(versions.with_equations(code, _quietened))())


def _quietened(eqn: JaxprEqn) -> Any:
    safe = eqn.primitive is primitives.jit_p and sites.is_plain(eqn) and not versions.is_high(eqn)
    return eqn.replace(primitive=quiet_p) if safe and sites.only_records(eqn) else eqn


def eval_without_effects(code: Any) -> Values:
    """Runs a jaxpr without arguments, and JAX never sees its effects. Its result must be used."""
    opened = versions.with_constants(code, [None] * len(code.consts))  # they are tracers
    run = lambda *constants: jaxpr_as_fun(versions.with_constants(opened, constants))()
    return _silent_p.bind(*code.consts, code=_Opaque(opened, run, code.out_avals))  # type: ignore[no-any-return]


class _Opaque:
    """Code that JAX does not look into."""

    def __init__(self, body: Any, run: Any, outputs: Sequence[Any]) -> None:
        self.body, self.run, self.outputs = body, run, list(outputs)


def _inline(*operands: Any, **params: Any) -> Values:
    return list(jaxpr_as_fun(versions.jit_body(params))(*operands))


def _batch(axis: Any, operands: Values, dims: Any, **params: Any) -> Any:
    return _quietly(lambda: versions.batch(primitives.jit_p, axis, operands, dims, params))


def _remove_dead_code(used: list[bool], eqn: JaxprEqn) -> JaxprEqn:
    # During a trace it is a derivative that asks, and more code may die afterwards.
    if not any(used) or versions.is_tracing():
        return eqn
    barrier.expect()
    outputs = [var.aval for var in eqn.outvars]
    code = _Opaque(versions.jit_body(eqn.params), partial(_inline, **eqn.params), outputs)
    return eqn.replace(primitive=_silent_p, params={"code": code}, effects=frozenset())  # type: ignore[no-any-return]


def _lower_silently(ctx: Any, *operands: Any, code: _Opaque) -> Any:
    return mlir.lower_fun(code.run)(ctx, *operands)


def _lower(ctx: Any, *operands: Any, **params: Any) -> Any:
    return mlir.lower_fun(partial(_inline, **params))(ctx, *operands)


quiet_p.def_impl(_inline)
quiet_p.def_effectful_abstract_eval(primitives.jit_p.abstract_eval)
ad.primitive_jvps[quiet_p] = ad.primitive_jvps[primitives.jit_p]  # it is a plain jit again
batching.fancy_primitive_batchers[quiet_p] = _batch
versions.keep_when_dead(quiet_p, _remove_dead_code)
mlir.register_lowering(quiet_p, _lower, cacheable=False)

_silent_p.def_impl(lambda *operands, code: code.run(*operands))
_silent_p.def_abstract_eval(lambda *_, code: code.outputs)
versions.keep_when_dead(_silent_p, lambda _, eqn: eqn)
mlir.register_lowering(_silent_p, _lower_silently, cacheable=False)
