"""Keeps JAX's fast dispatch for a step that calls back, and waits for such steps.

JAX dispatches a function with any effect in Python, at a cost for each array that goes in or out,
whether or not a callback fires. But the effect is also what keeps a call from being removed as
dead code. So our calls keep it until JAX removes dead code for the last time, just before it lowers
the program. There the program's outermost equations shed it, unless they hold a loop that calls
back, or a callback of the user's.

Inner jaxprs never shed it. JAX caches what it makes of each, and would hand that to the earlier
passes of another program, whose last pass would then remove the call.

``jax.effects_barrier`` does not wait for a program without effects. A device runs its programs in
the order of their dispatch, so ``wait_for_rows`` gives each device a tiny one, and waits for that.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from monitor_client import runtime
from monitor_client.tracing import jax_internals
from monitor_client.tracing.jax_internals import CALLBACK_EFFECTS, DeadCodeRule
from monitor_client.tracing.walker import LOOPS

_ours: set[Primitive] = set()
_last_rewrites: list[Callable[[JaxprEqn], JaxprEqn]] = []
_needs_barrier = False
_tick = jax.jit(lambda x: x + np.int8(1))


def calls_back(primitive: Primitive, output_types: Callable[..., Any]) -> None:
    """Gives a primitive of ours its output types, and the effect that keeps it alive."""
    primitive.def_effectful_abstract_eval(
        lambda *types, **params: (output_types(*types, **params), CALLBACK_EFFECTS)
    )
    _ours.add(primitive)
    jax_internals.wrap_dead_code_rule(primitive, _remove_dead_code)


def before_lowering(rewrite: Callable[[JaxprEqn], JaxprEqn]) -> Callable[[JaxprEqn], JaxprEqn]:
    """In the last pass, ``rewrite`` gets each outermost equation that calls back."""
    _last_rewrites.append(rewrite)
    return rewrite


def _remove_dead_code(plain: DeadCodeRule, *given: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn, (needed, kept) = given[-1], plain(*given)
    if not eqn.effects & CALLBACK_EFFECTS:
        return needed, kept
    if kept is None or not kept.effects & CALLBACK_EFFECTS:
        # Its jaxpr was once a whole program, and JAX has cached that without its effect.
        needed, kept = [True] * len(eqn.invars), eqn
    if not jax_internals.is_last_pass():
        return needed, kept
    for rewrite in _last_rewrites:
        kept = rewrite(kept)
    # JAX's checks would find that the equation's effects are not those of its primitive.
    if _can_shed(kept) and not jax.config.jax_enable_checks:  # type: ignore[attr-defined]
        expect_steps()
        kept = kept.replace(effects=kept.effects - CALLBACK_EFFECTS)
    return needed, kept


def _can_shed(eqn: JaxprEqn) -> bool:
    """Whether all its callbacks are ours, and none of them is in a loop."""
    if eqn.primitive in _ours or not eqn.effects & CALLBACK_EFFECTS:
        return True
    inside = [each for jaxpr in jax_internals.inner_jaxprs(eqn.params) for each in jaxpr.eqns]
    return bool(inside) and eqn.primitive not in LOOPS and all(map(_can_shed, inside))


for _holder in jax_internals.with_dead_code_rules(
    (*jax_internals.CALLS, *LOOPS, primitives.cond_p)
):
    jax_internals.wrap_dead_code_rule(_holder, _remove_dead_code)


def expect_steps() -> None:
    """Says that programs may be running which ``jax.effects_barrier`` does not wait for."""
    global _needs_barrier
    _needs_barrier = True


@runtime.also_wait
def _wait() -> None:
    if not _needs_barrier:
        return
    on_cpu = jax.local_devices(backend="cpu")
    groups = [[device] for device in {*on_cpu, *filter(_is_used, jax.local_devices())}]
    if len(on_cpu) > 1:  # there, programs that span devices have an order of their own
        groups.append(on_cpu)
    with jax.core.eval_context(), jax.disable_jit(False), runtime.transfers_allowed():
        jax.block_until_ready(list(map(_dispatch, groups)))


def _is_used(device: Any) -> bool:
    """The first array on an accelerator would claim most of its memory."""
    return bool((device.memory_stats() or {}).get("peak_bytes_in_use", 1))


def _dispatch(devices: list[Any]) -> Any:
    with jax.set_mesh(mesh := Mesh(devices, "device")):  # in place of the user's
        return _tick(jax.device_put(np.int8(0), NamedSharding(mesh, PartitionSpec())))
