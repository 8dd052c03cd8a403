"""This module holds the primitive behind ``snapshot`` and ``progress``, and its rules.

A bare ``cond`` around ``io_callback`` raises under ``vmap`` and ``grad``. The primitive stays
whole through every transformation, and becomes that ``cond`` only when it is lowered.

Its operands are step, chain, keep and the leaves. All of them start with the same axes, the
lanes, which are the shape of ``keep``; each lane is one row.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from monitor_client.lifecycle import active
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.tracing import callbacks, dispatch, eager, hosts, packing, programs, versions
from monitor_client.tracing.callbacks import Target
from monitor_core.protocol.records import Array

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


def _lower(ctx: Any, *operands: Any, site: CallSite, numbered: bool, stack: bool) -> Any:
    target = Target.of(ctx)
    site = programs.placed(site, ctx.avals_in[2].size, target.sharing(numbered))
    takes_turns = bool(site.compiled and site.compiled.disorder) and target.devices == 1
    answer = np.zeros(int(takes_turns), np.int32)

    def receive(lines: Array | Callable[[], Array]) -> Any:
        active.deliver(site, lines)
        return answer

    def program(turn: list[Any], step: Any, chain: Any, keep: Any, *leaves: Any) -> list[Any]:
        # A lone lane is known to be kept once it is sent. With keep used only as the condition, XLA
        # makes one operation of the whole test, and a skipped step is that much cheaper.
        kept: Any = keep if keep.size > 1 else np.ones(keep.shape, bool)

        def send() -> list[Any]:
            lines = packing.pack(step, chain, kept, leaves, numbered)
            if turn:
                return [target.exchange(receive, 1, lines)[0]]
            target.send(receive, lines)
            return []

        def show() -> list[Any]:
            take = lambda arrays: receive(partial(_packed, site, numbered, *arrays))
            return list(callbacks.show(take, len(turn), [step, chain, kept, *leaves]))

        if not keep.size:
            return turn
        apart = target.shares_memory(leaves) and all(map(packing.is_native, leaves))
        due = packing.any_kept(keep) & (turn[0] == 0) if turn else packing.any_kept(keep)
        return lax.cond(due, show if apart else send, lambda: turn)  # type: ignore[no-any-return]

    if takes_turns:
        programs.lower_in_turn(ctx, site.name, program, operands)
        return []
    return mlir.lower_fun(partial(program, []), multiple_results=True)(ctx, *operands)


def _packed(
    site: CallSite, numbered: bool, step: Array, chain: Array, keep: Array, *leaves: Array
) -> Array:
    if numbered:
        chain = packed.numbered(chain.ravel(), keep.size)
    return packed.pack(site, step, chain, keep, leaves)


emit_p.def_impl(eager.run)
dispatch.calls_back(emit_p, lambda *_, **__: [])
batching.primitive_batchers[emit_p] = _batch
ad.primitive_jvps[emit_p] = _jvp
versions.stay_in_loops(emit_p)
ad.primitive_transposes[emit_p] = lambda _, *operands, **__: [None] * len(operands)
# On TPU every callback needs a channel of its own, which a cached lowering would share.
mlir.register_lowering(emit_p, _lower, cacheable=False)
