"""Compiles a function for an accelerator, and says where its program makes the host wait.

Without an accelerator, XLA's GPU compiler stands in: it needs only a description of the card. Such
a program cannot run, and cannot hold a matrix product, which needs cuBLAS.
"""

import functools
import re
from contextlib import ExitStack
from unittest import mock

import jax
import jax.extend
import pytest
from jax._src import compiler
from jax.experimental import topologies
from jax.interpreters import mlir

from harness.platforms import ON_ACCELERATOR

_CARD = {  # an H100
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{major: 9}",
    "device_memory_size": 79 * 2**30,
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3350 * 10**9,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
    "compile_time_toolkit_version": '"12.8.0"',
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
}


@functools.cache
def devices():
    if ON_ACCELERATOR:
        return jax.local_devices()
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    config = f'platform_name: "CUDA" dnn_version_info {{major: 9}} gpu_device_info {{{card}}}'
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x4", target_config=config
    ).devices


def compiled(jitted, *arguments, sharded=False):
    """``arguments`` may be only shapes. ``sharded`` splits their first axes over four devices."""
    if sharded and len(devices()) < 4:
        pytest.skip("it needs four devices")
    mesh = jax.sharding.Mesh(devices()[: 4 if sharded else 1], "device")

    def placed(leaf):
        kind = jax.eval_shape(lambda x: x, leaf)
        spec = jax.P("device") if sharded and kind.ndim else jax.P()
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=jax.NamedSharding(mesh, spec))

    with ExitStack() as patches:
        if not ON_ACCELERATOR:  # a client that only compiles has no runtime to take callbacks
            cpu, load = jax.extend.backend.get_backend("cpu"), compiler.backend_compile_and_load
            without = lambda client, *given: load(client, *given[:3], given[3] * (client is cpu))
            patches.enter_context(mock.patch.object(compiler, "backend_compile_and_load", without))
            patches.enter_context(
                mock.patch.object(mlir.ModuleContext, "get_backend", return_value=cpu)
            )
        return Program(jitted.lower(*jax.tree.map(placed, arguments)).compile())


class Program:
    """The host waits for the device at each branch, and in each loop of unknown length."""

    def __init__(self, executable):
        self.text = executable.as_text()
        self.temporary_mib = executable.memory_analysis().temp_size_in_bytes / 2**20
        found = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", self.text, re.M | re.S)
        self._bodies = {"ENTRY" if entry else name: body for entry, name, body in found}

    def count(self, operation):
        return len(re.findall(rf" {operation}(?:-start)?\(", self.text))

    @property
    def waits(self):
        """The places at which a call waits, even if it takes no branch."""
        return self._waits("ENTRY")

    @property
    def loops(self):
        """By the length of each loop that has a known one, the waits in an iteration."""
        loops = re.findall(r' while\(.*body=%([\w.-]+).*"known_trip_count":{"n":"(\d+)', self.text)
        return {int(trips): self._waits(body) for body, trips in loops}

    @property
    def largest_copy(self):
        """In words, of a row buffer."""
        sizes = re.findall(r"= u32\[(\d+)\]\S* (?:copy|concatenate)\(", self.text)
        return max(map(int, sizes), default=0)

    def _waits(self, name):
        found = 0
        for line in self._bodies[name].splitlines():
            if " while(" in line and "known_trip_count" not in line:
                found += 1
            elif inner := re.search(r" (?:while|call)\(.*(?:body|to_apply)=%([\w.-]+)", line):
                found += self._waits(inner[1])
            else:
                found += bool(re.search(r" conditional\(|python_gpu_callback| recv\(", line))
        return found
