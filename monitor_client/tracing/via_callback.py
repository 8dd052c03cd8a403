"""Rows that leave compiled code by a callback, whatever the platform and the sharding.

This is the default way out. A loop can also ``ask`` the host a question, and wait for its answer.
``dispatch`` keeps a step that holds either quick to call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.tracing import bundles, dispatch, jax_internals, packing, programs
from monitor_client.tracing.jax_internals import Placement
from monitor_core import settings
from monitor_core.protocol.records import Array

# On CPU, io_callback has XLA's thread pool copy an operand of this size or more. If the loop
# holds every thread of the pool (one core, or as many devices as cores), that copy never starts
# and the program hangs. buffer_callback makes no such copy.
_POOLED_COPY_BYTES = 100 * 1024

Reader: TypeAlias = Callable[[list[Array]], Sequence[int]]

Responder = Callable[[Array], Array]

_INTEGER = jax.ShapeDtypeStruct((), np.int32)

_ask_p = Primitive("jax_monitor_ask")


@dataclass(frozen=True)
class Target:
    """Where a program is being compiled for."""

    platforms: tuple[str, ...]
    partitioned: bool
    """Whether the compiler spreads this code over devices, as opposed to pmap or shard_map."""
    devices: int
    automatic_axes: tuple[Any, ...] = ()
    """In a shard_map over only some axes, the others."""

    @classmethod
    def of(cls, lowering_context: Any) -> Self:
        """It also makes that program ready for a callback."""
        platforms, devices, mesh, manual_axes = Placement.of(lowering_context)
        if platforms == ("cpu",):
            jax_internals.protect_result(lowering_context)
        else:
            _check_cpu_backend()
        if mesh is None:
            return cls(platforms, devices > 1, devices)
        axes = tuple(axis for axis in mesh.axis_names if axis not in manual_axes)
        return cls(platforms, bool(axes), devices, axes)

    @property
    def on_cpu(self) -> bool:
        return self.platforms == ("cpu",)

    def sharing(self, numbered: bool) -> int:
        """How many devices may record one chain. If it is ``numbered``, each has its own."""
        return 1 if numbered or (self.partitioned and not self.automatic_axes) else self.devices

    def uses_io_callback(self, words: jax.Array) -> bool:
        """Otherwise ``buffer_callback``."""
        large = words.nbytes >= _POOLED_COPY_BYTES
        return not (self.on_cpu and (large or settings.callback() == "buffer"))

    def shares_memory(self, arrays: Sequence[jax.Array]) -> bool:
        """Whether the host should read these where they lie, and not joined in one operand.

        Joining takes a copy, and kernels that XLA must compile.
        """
        large = sum(each.nbytes for each in arrays) >= _POOLED_COPY_BYTES
        return large and self.on_cpu and not self.partitioned

    def send(self, receive: Callable[[Array], object], words: jax.Array) -> None:
        """Calls ``receive`` once with all of ``words``. It must not keep that view."""
        by_io_callback = self.uses_io_callback(words)

        def take(words: Any) -> Any:
            receive(np.asarray(words))

        def call(words: jax.Array) -> None:
            if "tpu" in self.platforms:  # a program waits for a callback only if it has a result
                io_callback(lambda words: take(words) or np.int32(0), _INTEGER, words)
            elif by_io_callback:
                io_callback(take, None, words)
            else:
                buffer_callback(lambda _, __, words: take(words), (), has_side_effect=True)(words)

        if self.automatic_axes:
            _on_first_device(call, words, None, self.automatic_axes)
        elif self.partitioned and not by_io_callback:  # which sees to this itself
            mesh = jax.sharding.get_abstract_mesh()
            mesh = jax.typeof(words).sharding.mesh if mesh.empty else mesh
            mesh = AbstractMesh((self.devices,), ("device",)) if mesh.empty else mesh
            _on_first_device(call, words, mesh, mesh.axis_names)
        else:
            call(words)

    def exchange(self, answer: Callable[[Array], Array], size: int, words: jax.Array) -> Any:
        """As ``send``, returning ``size`` int32 values. Not for partitioned code."""
        result = jax.ShapeDtypeStruct((size,), np.int32)
        if self.uses_io_callback(words):
            return io_callback(lambda words: answer(np.asarray(words)), result, words)

        def direct(_: Any, output: Any, words: Any) -> None:
            np.asarray(output)[:] = answer(np.asarray(words))

        return buffer_callback(direct, result, has_side_effect=True)(words)


def lower_rows(ctx: Any, *operands: Any, site: CallSite, numbered: bool, stack: bool) -> Any:
    """What ``emit_p`` becomes in compiled code: a ``cond`` around a callback.

    Where a name has several snapshots, they take turns in the order in which they were written.
    """
    target = Target.of(ctx)
    site = programs.placed(site, ctx.avals_in[2].size, target.sharing(numbered))
    takes_turns = bool(site.compiled and site.compiled.disorder) and target.devices == 1
    answer = np.zeros(int(takes_turns), np.int32)

    def receive(lines: Array | Callable[[], Array]) -> Any:
        bundles.deliver(site, lines)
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

        def share() -> list[Any]:
            take = lambda arrays: receive(partial(_packed, site, numbered, *arrays))
            return list(show(take, len(turn), [step, chain, kept, *leaves]))

        if not keep.size:
            return turn
        apart = target.shares_memory(leaves) and all(map(packing.is_native, leaves))
        due = packing.any_kept(keep) & (turn[0] == 0) if turn else packing.any_kept(keep)
        return lax.cond(due, share if apart else send, lambda: turn)  # type: ignore[no-any-return]

    if takes_turns:
        jax_internals.lower_in_turn(ctx, site.name, program, operands)
        return []
    return mlir.lower_fun(partial(program, []), multiple_results=True)(ctx, *operands)


def _packed(
    site: CallSite, numbered: bool, step: Array, chain: Array, keep: Array, *leaves: Array
) -> Array:
    if numbered:
        chain = packed.numbered(chain.ravel(), keep.size)
    return packed.pack(site, step, chain, keep, leaves)


def show(answer: Reader, size: int, arrays: Sequence[jax.Array]) -> Any:
    """For ``shares_memory``. ``answer`` gets views of ``arrays``, and gives ``size`` integers."""

    def direct(_: Any, outputs: Any, *buffers: Any) -> None:
        for output, value in zip(outputs, answer(list(map(np.asarray, buffers))), strict=True):
            np.asarray(output)[...] = value

    return buffer_callback(direct, (_INTEGER,) * size, has_side_effect=True)(*arrays)


def transfer(answer: Reader, size: int, arrays: Sequence[jax.Array]) -> Any:
    """As ``show``, from an accelerator."""
    reply = lambda *arrays: np.array(answer(list(map(np.asarray, arrays))), np.int32)
    return io_callback(reply, jax.ShapeDtypeStruct((size,), np.int32), *arrays)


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


def ask(answer: Responder, size: int, question: Any) -> jax.Array:
    """``answer(question)``, which must be ``size`` int32 values.

    The lanes of ``vmap`` ask together, their questions joined in one vector, and share the answer.
    One call may be compiled twice, as the condition of a mapped ``while_loop`` is. An ``answer``
    that must tell those apart has a method ``compiled_at(scope)``, which gives the one for each.
    """
    return _ask_p.bind(question, answer=answer, size=size)  # type: ignore[no-any-return]


def is_question(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _ask_p


def _ask_eagerly(question: Any, answer: Responder, size: int) -> jax.Array:
    with jax.transfer_guard("allow"):
        return jnp.asarray(answer(np.asarray(question)))


def _batch_questions(
    operands: Sequence[Any], axes: Sequence[int], answer: Responder, size: int
) -> Any:
    return ask(answer, size, jnp.moveaxis(operands[0], axes[0], 0).ravel()), None


def _lower_question(ctx: Any, question: Any, answer: Responder, size: int) -> Any:
    target = Target.of(ctx)
    if hasattr(answer, "compiled_at"):
        answer = answer.compiled_at(jax_internals.scope_being_lowered(ctx))

    def call(question: jax.Array) -> Any:
        result = jax.ShapeDtypeStruct((size,), np.int32)
        return io_callback(lambda question: answer(np.asarray(question)), result, question)

    def on_first_device(question: jax.Array) -> Any:
        first = lax.axis_index(target.automatic_axes) == 0
        reply = lax.cond(first, call, lambda _: jnp.zeros(size, np.int32), question)
        return lax.psum(reply, target.automatic_axes)

    def program(question: jax.Array) -> Any:
        if target.automatic_axes:
            specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
            return jax.shard_map(on_first_device, check_vma=False, **specs)(question)
        return call(question) if target.partitioned else target.exchange(answer, size, question)

    return mlir.lower_fun(program, multiple_results=False)(ctx, question)


_ask_p.def_impl(_ask_eagerly)
dispatch.calls_back(_ask_p, lambda _, answer, size: ShapedArray((size,), np.dtype(np.int32)))
batching.primitive_batchers[_ask_p] = _batch_questions
mlir.register_lowering(_ask_p, _lower_question, cacheable=False)
