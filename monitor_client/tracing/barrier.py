"""This module waits for programs whose callbacks JAX does not know of.

A device runs its programs in the order of their dispatch, as ``jax.effects_barrier`` too assumes.
So it is enough to give each device a tiny one, and wait for that.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from monitor_client import runtime

_expected = False
_tick = jax.jit(lambda x: x + np.int8(1))


def expect() -> None:
    """Says that such a program is being compiled."""
    global _expected
    _expected = True


@runtime.also_wait
def _wait() -> None:
    if not _expected:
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
