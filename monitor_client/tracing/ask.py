"""This primitive asks the host a question from inside a loop, and returns its answer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from monitor_client.tracing import dispatch
from monitor_client.tracing.callbacks import Target
from monitor_core.protocol.records import Array

Responder = Callable[[Array], Array]

_ask_p = Primitive("jax_monitor_ask")


def ask(answer: Responder, size: int, question: Any) -> jax.Array:
    """``answer(question)``, which must be ``size`` int32 values.

    The lanes of ``vmap`` ask together, their questions joined in one vector, and share the answer.
    One call may be compiled twice, as the condition of a mapped ``while_loop`` is. An ``answer``
    that must tell those apart has a method ``compiled_at(scope)``, which gives the one for each.
    """
    return _ask_p.bind(question, answer=answer, size=size)  # type: ignore[no-any-return]


def _run_eagerly(question: Any, answer: Responder, size: int) -> jax.Array:
    with jax.transfer_guard("allow"):
        return jnp.asarray(answer(np.asarray(question)))


def _batch(operands: Sequence[Any], axes: Sequence[int], answer: Responder, size: int) -> Any:
    return ask(answer, size, jnp.moveaxis(operands[0], axes[0], 0).ravel()), None


def _lower(ctx: Any, question: Any, answer: Responder, size: int) -> Any:
    target = Target.of(ctx)
    if hasattr(answer, "compiled_at"):
        answer = answer.compiled_at(str(ctx.name_stack))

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


_ask_p.def_impl(_run_eagerly)
dispatch.calls_back(_ask_p, lambda _, answer, size: ShapedArray((size,), np.dtype(np.int32)))
batching.primitive_batchers[_ask_p] = _batch
mlir.register_lowering(_ask_p, _lower, cacheable=False)
