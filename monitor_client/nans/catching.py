"""This primitive sends a step's inputs to the host, for the lanes whose outputs were bad.

Unlike ``snapshot``, it leaves alone what the lanes of ``vmap`` share, such as a data set, and packs
only the few lanes that the host asks for.

Its operands are the device's number, whether each lane failed, and the values. ``mapped`` says for
each value which of the lanes' axes it has.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from monitor_client.nans.keeper import Keeper
from monitor_client.recording import packed
from monitor_client.tracing import emit, finiteness, packing
from monitor_client.tracing.callbacks import Target
from monitor_client.tracing.lanes import by_flag, guards
from monitor_client.tracing.versions import CALLBACK_EFFECTS

_Mapped = tuple[tuple[bool, ...], ...]

_catch_p = Primitive("jax_monitor_catch")
_catch_p.multiple_results = True


def catch(keeper: Keeper, failed: Any, values: Sequence[Any]) -> None:
    _catch_p.bind(emit.device(), failed, *values, keeper=keeper, mapped=((),) * len(values))


def _of_lane(
    lane: Any, lanes: tuple[int, ...], values: Sequence[Any], mapped: _Mapped
) -> list[Any]:
    index = [lane // int(np.prod(lanes[axis + 1 :])) % size for axis, size in enumerate(lanes)]
    picks = (tuple(at for at, has in zip(index, own, strict=True) if has) for own in mapped)
    return [value[pick] if pick else value for value, pick in zip(values, picks, strict=True)]


@jax.transfer_guard("allow")
def _run_eagerly(
    device: Any, failed: Any, *values: Any, keeper: Keeper, mapped: _Mapped
) -> list[Any]:
    failed = np.asarray(failed)
    for lane in np.flatnonzero(failed).tolist():
        if keeper.quota.claim(chain := int(device) * failed.size + lane):
            own = map(np.asarray, _of_lane(lane, failed.shape, values, mapped))
            leaves = [leaf.astype(packing.operand_dtype(leaf.dtype)) for leaf in own]
            lines = packed.pack(keeper.site, np.array(0), np.array(chain), np.array(True), leaves)
            keeper.take(lines)
    return []


@jax.transfer_guard("allow")
def _batch(operands: Sequence[Any], axes: Sequence[Any], keeper: Keeper, mapped: _Mapped) -> Any:
    failed = (
        emit.as_lanes(operands, axes)[1]
        if axes[1] is None
        else jnp.moveaxis(operands[1], axes[1], 0)
    )
    pairs = list(zip(operands[2:], axes[2:], strict=True))
    values = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = tuple((axis is not None, *own) for (_, axis), own in zip(pairs, mapped, strict=True))
    return _catch_p.bind(operands[0], failed, *values, keeper=keeper, mapped=mapped), []


def _lower(ctx: Any, *operands: Any, keeper: Keeper, mapped: _Mapped) -> Any:
    target = Target.of(ctx)

    def program(device: Any, failed: Any, *values: Any) -> list[Any]:
        def send(left: Any) -> Any:
            lane = jnp.argmax(left).astype(np.int32)
            own = _of_lane(lane, failed.shape, [packing.whole(x) for x in values], mapped)
            header = np.int32(0), device * np.int32(failed.size) + lane, np.True_
            target.send(keeper.take, packing.pack(*header, own, numbered=False))
            return left.at[lane].set(False)

        def send_those_wanted() -> None:
            lanes = packing.whole(failed).ravel()
            steps, devices = jnp.zeros(lanes.shape, np.int32), jnp.broadcast_to(device, lanes.shape)
            gate = lambda chain, _: keeper.quota.claim(chain)
            lax.while_loop(jnp.any, send, finiteness.wanted(gate, lanes, steps, devices))

        if failed.size:
            lax.cond(packing.any_kept(failed), send_those_wanted, lambda: None)
        return []

    return mlir.lower_fun(program, multiple_results=True)(ctx, *operands)


_catch_p.def_impl(_run_eagerly)
_catch_p.def_effectful_abstract_eval(lambda *_, **__: ([], CALLBACK_EFFECTS))
batching.primitive_batchers[_catch_p] = _batch
ad.primitive_jvps[_catch_p] = lambda primals, _, **params: (_catch_p.bind(*primals, **params), [])
ad.primitive_transposes[_catch_p] = lambda _, *operands, **__: [None] * len(operands)
guards[_catch_p] = by_flag(1)
mlir.register_lowering(_catch_p, _lower, cacheable=False)
