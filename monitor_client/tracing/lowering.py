"""What the primitive compiles to: a ``cond`` that packs the lanes and makes one callback."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from monitor_client import active, settings
from monitor_client.recording import packed
from monitor_client.recording.packed import Source

# On CPU, io_callback has XLA's thread pool copy an operand of this size or more. If the loop
# holds every thread of the pool (one core, or as many devices as cores), that copy never starts
# and the program hangs. buffer_callback makes no such copy.
_POOLED_COPY_BYTES = 100 * 1024


def lower(ctx: Any, *operands: Any, source: Source, numbered: bool, stack: bool) -> Any:
    def program(step: Any, chain: Any, keep: Any, *leaves: Any) -> list[Any]:
        def send() -> None:
            to_host(ctx, source, pack(step, chain, keep, leaves, numbered))

        if keep.size:
            lax.cond(jnp.any(keep), send, lambda: None)
        return []

    return mlir.lower_fun(program, multiple_results=True)(ctx, *operands)


def operand_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    result = packed.packed_dtype(dtype)
    assert result is not None  # checked when the leaf was flattened
    return result


def pack(step: Any, chain: Any, keep: Any, leaves: Sequence[Any], numbered: bool) -> jax.Array:
    """The device's twin of ``packed.pack``."""
    lanes = keep.size
    step, chain, keep = (_whole(x).reshape(lanes) for x in (step, chain, keep))
    if numbered:
        chain = chain * lanes + lax.iota(np.int32, lanes)
    header = [step]
    if step.dtype.itemsize == 4:
        header.append(-(step < 0).astype(np.int32))  # the high word
    parts = [*header, chain, keep.astype(np.uint32), *(_whole(x) for x in leaves if x.size)]
    return jnp.concatenate([_words(part.reshape(lanes, -1)) for part in parts], axis=1)


def _whole(x: Any) -> Any:
    """``x`` on every device. With explicit sharding, JAX will not gather it unasked."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def _words(x: Any) -> jax.Array:
    """A matrix's bytes as 32-bit words, each of its rows padded to a whole word."""
    lanes = len(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1).reshape(lanes, -1)
    x = x.astype(np.uint8 if x.dtype == bool else operand_dtype(x.dtype))
    if (per_word := packed.WORD_BYTES // x.dtype.itemsize) > 1:
        x = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % per_word))).reshape(lanes, -1, per_word)
    return lax.bitcast_convert_type(x, np.uint32).reshape(lanes, -1)


def to_host(ctx: Any, source: Source, lines: jax.Array) -> None:
    on_cpu = tuple(ctx.module_context.platforms) == ("cpu",)
    direct = on_cpu and (settings.callback() == "buffer" or lines.nbytes >= _POOLED_COPY_BYTES)

    def call(lines: jax.Array) -> None:
        if direct:
            buffer_callback(partial(_receive_buffer, source), (), has_side_effect=True)(lines)
        else:
            io_callback(partial(_receive, source), None, lines)

    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        automatic = [axis for axis in context.mesh.axis_names if axis not in context.manual_axes]
        _on_first_device(call, lines, None, automatic)
    elif direct and context.num_devices > 1:  # io_callback sees to this itself
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(lines).sharding.mesh if mesh.empty else mesh
        mesh = AbstractMesh((context.num_devices,), ("device",)) if mesh.empty else mesh
        _on_first_device(call, lines, mesh, mesh.axis_names)
    else:
        call(lines)


def _on_first_device(
    call: Callable[[jax.Array], None], lines: jax.Array, mesh: Any, axes: Sequence[Any]
) -> None:
    """Along ``axes`` all devices hold the same lines, and only one may report them."""

    def first(lines: jax.Array) -> None:
        lax.cond(lax.axis_index(tuple(axes)) == 0, call, lambda _: None, lines)

    if not axes:
        call(lines)
        return
    specs = {"in_specs": PartitionSpec(), "out_specs": None}
    jax.shard_map(first, mesh=mesh, axis_names=frozenset(axes), check_vma=False, **specs)(lines)


def _receive(source: Source, lines: Any) -> None:
    active.deliver(source, np.asarray(lines))


def _receive_buffer(source: Source, context: Any, outputs: Any, lines: Any) -> None:
    _receive(source, lines)
