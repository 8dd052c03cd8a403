"""The primitive behind ``snapshot`` and ``progress``, and its rules.

A bare ``cond`` around ``io_callback`` raises under ``vmap`` and ``grad``. The primitive stays
whole through every transformation, and becomes that ``cond`` only when it is lowered.

Its operands are step, chain, keep and the leaves. All of them start with the same axes, the
lanes, which are the shape of ``keep``; each lane is one row.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from monitor_client.recording.packed import CallSite
from monitor_client.tracing import dispatch, hosts, jax_internals, packing, via_callback, via_python

emit_p = Primitive("jax_monitor_emit")
emit_p.multiple_results = True


def emit(site: CallSite, step: Any, chain: Any, keep: Any, leaves: list[Any], stack: bool) -> None:
    """With ``chain`` None the lanes are numbered in order, device after device."""
    numbered = chain is None
    _bind((step, device() if numbered else chain, keep, *leaves), site, numbered, stack)


def device() -> Any:
    """The number of this device under ``pmap`` or ``shard_map``, among those of all processes."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return hosts.number(lax.axis_index(axes) if axes else np.int32(0))


def as_lanes(operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """For a ``vmap`` rule: every operand with the mapped axis first."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]


def _bind(operands: Sequence[Any], site: CallSite, numbered: bool, stack: bool) -> None:
    packing.check_limits(site, math.prod(np.shape(operands[2])))
    emit_p.bind(*operands, site=site, numbered=numbered, stack=stack)


@jax.transfer_guard("allow")  # an eager vmap broadcasts what the host knows
def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], site: CallSite, numbered: bool, stack: bool
) -> tuple[list[Any], list[Any]]:
    """JAX calls this only if an operand is mapped, so ``jacfwd`` does not multiply rows."""
    mapped = as_lanes(operands, axes)
    size = len(mapped[0])
    if stack and axes[1] is None:  # where chain is mapped, the lanes are chains after all
        step, chain, keep = operands[:3]
        if axes[0] is not None:
            lowest = np.array(np.iinfo(step.dtype).min, step.dtype)
            step = jnp.max(jnp.where(mapped[2], mapped[0], lowest), axis=0, initial=lowest)
        if axes[2] is not None:
            keep = jnp.any(mapped[2], axis=0)
        mapped = [step, chain, keep, *(jnp.moveaxis(x, 0, np.ndim(keep)) for x in mapped[3:])]
        slots = (dataclasses.replace(slot, shape=(size, *slot.shape)) for slot in site.slots)
        site = dataclasses.replace(site, slots=tuple(slots))
    _bind(mapped, site, numbered, stack)
    return [], []


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return emit_p.bind(*primals, **params), []


emit_p.def_impl(via_python.run)
dispatch.calls_back(emit_p, lambda *_, **__: [])
batching.primitive_batchers[emit_p] = _batch
ad.primitive_jvps[emit_p] = _jvp
jax_internals.stay_in_loops(emit_p)
ad.primitive_transposes[emit_p] = lambda _, *operands, **__: [None] * len(operands)
# On TPU every callback needs a channel of its own, which a cached lowering would share.
mlir.register_lowering(emit_p, via_callback.lower_rows, cacheable=False)
