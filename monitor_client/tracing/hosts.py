"""Counts chains over all processes of a multi-host job, and records each value once.

A program that spans the processes needs nothing of this, since JAX numbers its devices globally
and calls back from one of them. A program that each process runs alone does.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from monitor_client import runtime
from monitor_client.tracing.jax_internals import Placement

# Which kind of program it is shows only when it is lowered.
_number_p = Primitive("jax_monitor_number")


def number(device: Any) -> Any:
    """The place of a program's device among those of all processes."""
    return device if runtime.process_index() is None else _number_p.bind(device)


def gather(operands: Sequence[Any]) -> Sequence[Any] | None:
    """Eager operands, readable on this host. Of the processes that share one, all but the first
    get None. Like any operation on a sharded array, it needs every process that holds a part."""
    if not jax.distributed.is_initialized() or not (spread := list(filter(_is_spread, operands))):
        return operands
    whole = [_replicate(x) if _is_spread(x) else x for x in operands]
    first = min(device.process_index for device in spread[0].sharding.device_set)
    return whole if first == jax.process_index() else None


def _is_spread(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def _replicate(x: Any) -> Any:
    """This process's copy of all of ``x``."""
    if not x.is_fully_replicated:
        x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))
    return x.addressable_data(0)


def _lower(ctx: Any, device: Any) -> Any:
    _, devices, mesh, manual_axes = Placement.of(ctx)
    chains = math.prod(mesh.shape[axis] for axis in manual_axes)
    spans = mesh.is_multi_process if isinstance(mesh, Mesh) else devices > jax.local_device_count()
    before = 0 if spans else chains * jax.process_index()
    shift = lambda device: lax.add(device, lax.full_like(device, before))
    return mlir.lower_fun(shift, multiple_results=False)(ctx, device)


_number_p.def_impl(lambda device: np.asarray(device) + np.int32(jax.process_index()))
_number_p.def_abstract_eval(lambda device: device)
mlir.register_lowering(_number_p, _lower, cacheable=False)
