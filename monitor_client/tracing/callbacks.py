"""This module calls the host from compiled code, whatever the platform and the sharding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import AbstractMesh, PartitionSpec

from monitor_client.tracing import results
from monitor_client.tracing.versions import Placement
from monitor_core import settings
from monitor_core.protocol.records import Array

# On CPU, io_callback has XLA's thread pool copy an operand of this size or more. If the loop
# holds every thread of the pool (one core, or as many devices as cores), that copy never starts
# and the program hangs. buffer_callback makes no such copy.
_POOLED_COPY_BYTES = 100 * 1024

Reader: TypeAlias = Callable[[list[Array]], Sequence[int]]


@dataclass(frozen=True)
class Target:
    """Where a program is being compiled for."""

    on_cpu: bool
    partitioned: bool
    """Whether the compiler spreads this code over devices, as opposed to pmap or shard_map."""
    devices: int
    automatic_axes: tuple[Any, ...] = ()
    """In a shard_map over only some axes, the others."""

    @classmethod
    def of(cls, lowering_context: Any) -> Self:
        """It also makes that program ready for a callback."""
        platforms, devices, mesh, manual_axes = Placement.of(lowering_context)
        on_cpu = platforms == ("cpu",)
        if on_cpu:
            results.protect(lowering_context)
        else:
            _check_cpu_backend()
        if mesh is None:
            return cls(on_cpu, devices > 1, devices)
        axes = tuple(axis for axis in mesh.axis_names if axis not in manual_axes)
        return cls(on_cpu, bool(axes), devices, axes)

    def sharing(self, numbered: bool) -> int:
        """How many devices may record one chain. If it is ``numbered``, each has its own."""
        return 1 if numbered or (self.partitioned and not self.automatic_axes) else self.devices

    def delivery(self, words: jax.Array) -> Literal["io", "buffer"]:
        large = words.nbytes >= _POOLED_COPY_BYTES
        return "buffer" if self.on_cpu and (large or settings.callback() == "buffer") else "io"

    def shares_memory(self, arrays: Sequence[jax.Array]) -> bool:
        """Whether the host should read these where they lie, and not joined in one operand.

        Joining takes a copy, and kernels that XLA must compile.
        """
        large = sum(each.nbytes for each in arrays) >= _POOLED_COPY_BYTES
        return large and self.on_cpu and not self.partitioned

    def send(self, receive: Callable[[Array], object], words: jax.Array) -> None:
        """Calls ``receive`` once with all of ``words``. It must not keep that view."""
        delivery = self.delivery(words)

        def take(words: Any) -> None:
            receive(np.asarray(words))

        def call(words: jax.Array) -> None:
            if delivery == "io":
                io_callback(take, None, words)
            else:
                buffer_callback(lambda _, __, words: take(words), (), has_side_effect=True)(words)

        if self.automatic_axes:
            _on_first_device(call, words, None, self.automatic_axes)
        elif self.partitioned and delivery == "buffer":  # io_callback sees to this itself
            mesh = jax.sharding.get_abstract_mesh()
            mesh = jax.typeof(words).sharding.mesh if mesh.empty else mesh
            mesh = AbstractMesh((self.devices,), ("device",)) if mesh.empty else mesh
            _on_first_device(call, words, mesh, mesh.axis_names)
        else:
            call(words)

    def exchange(self, answer: Callable[[Array], Array], size: int, words: jax.Array) -> Any:
        """As ``send``, returning ``size`` int32 values. Not for partitioned code."""
        result = jax.ShapeDtypeStruct((size,), np.int32)
        if self.delivery(words) == "io":
            return io_callback(lambda words: answer(np.asarray(words)), result, words)

        def direct(_: Any, output: Any, words: Any) -> None:
            np.asarray(output)[:] = answer(np.asarray(words))

        return buffer_callback(direct, result, has_side_effect=True)(words)


def show(answer: Reader, size: int, arrays: Sequence[jax.Array]) -> Any:
    """For ``shares_memory``. ``answer`` gets views of ``arrays``, and gives ``size`` integers."""

    def direct(_: Any, outputs: Any, *buffers: Any) -> None:
        for output, value in zip(outputs, answer(list(map(np.asarray, buffers))), strict=True):
            np.asarray(output)[...] = value

    integers = (jax.ShapeDtypeStruct((), np.int32),) * size
    return buffer_callback(direct, integers, has_side_effect=True)(*arrays)


def _check_cpu_backend() -> None:
    """Without one, io_callback raises at the loop's first row."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise RuntimeError(
            "jax-monitor hands rows to the host through JAX's CPU backend, which is turned off. "
            "Add cpu to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu. The first one runs your code."
        ) from None


def _on_first_device(
    call: Callable[[jax.Array], None], words: jax.Array, mesh: Any, axes: Sequence[Any]
) -> None:
    """Along ``axes`` all devices hold the same words, and only one may report them."""

    def first(words: jax.Array) -> None:
        lax.cond(lax.axis_index(tuple(axes)) == 0, call, lambda _: None, words)

    specs: Any = {"in_specs": PartitionSpec(), "out_specs": None}
    # Over every axis, since before JAX 0.10.2 a callback sees only those of the nearest shard_map.
    jax.shard_map(first, mesh=mesh, check_vma=False, **specs)(words)
