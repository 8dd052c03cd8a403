"""Tests values for NaNs and infinities, and asks the host about the first that fail.

Once a loop has blown up, each later step fails the test too, and a device has no memory of that. So
a step that fails sends a few words to the host, whose answer says whether its rows are wanted.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from monitor_client.tracing import dispatch, emit, lanes, packing
from monitor_client.tracing.bundles import Gate
from monitor_client.tracing.via_callback import ask
from monitor_core.protocol.records import Array

_SMALL_LEAF = 4_096  # elements. Larger ones may be sharded, and each in its own way
_SHORT_ROW = 16
# Not 0, which a library may skip, and so small that no row of finite numbers overflows.
_WEIGHT = 2.0**-40

_wanted_p = Primitive("jax_monitor_wanted")


def can_fail(leaf: Any) -> bool:
    kind = getattr(leaf, "dtype", type(leaf) if isinstance(leaf, float | complex) else int)
    return bool(jnp.issubdtype(kind, jnp.inexact))


def fails(leaf: Any) -> Any:
    """Whether some element is not finite.

    XLA sums faster than it reduces booleans. On a CPU it multiplies a matrix by a vector faster
    still, but elsewhere the sum can join the kernel that makes the leaf, and so needs no memory.
    """
    leaf = lax.stop_gradient(leaf)
    return _matrix_fails(leaf) if _is_large_matrix(leaf) else _sum_fails(leaf)


def _sum_fails(leaf: Any) -> Any:
    return jnp.isnan(jnp.sum(leaf * 0))


@jax.jit
def _matrix_fails(leaf: Any) -> Any:
    def by_rows(leaf: Any) -> Any:
        weights = lax.full(leaf.shape[-1:], _WEIGHT, leaf.dtype)
        return _sum_fails(jnp.dot(leaf, weights, precision=lax.Precision.HIGHEST))

    return lax.platform_dependent(leaf, cpu=by_rows, default=_sum_fails)


def _is_large_matrix(leaf: Any) -> bool:
    kind = jax.typeof(leaf)
    large = kind.ndim > 1 and kind.size > _SMALL_LEAF and kind.shape[-1] >= _SHORT_ROW
    return large and kind.dtype in (np.float32, np.float64) and not any(kind.sharding.spec)


def result_fails(leaf: Any) -> Any:
    """The same, for an array that may be all that a program returns.

    On CPU, XLA cannot compile a program whose only result has a sum as its only other use. So one
    element is also tested by itself.
    """
    if not leaf.ndim or not leaf.size:
        return fails(leaf)
    if any(jax.typeof(leaf).sharding.spec):  # JAX refuses to slice it
        return ~jnp.isfinite(leaf).all()
    return fails(leaf) | jnp.isnan(leaf[(0,) * leaf.ndim])


@jax.jit
def any_fails(tree: Any) -> Any:
    """Small leaves of one type are tested together, since each kernel costs more than its work."""
    groups: defaultdict[object, list[Any]] = defaultdict(list)
    for at, leaf in enumerate(filter(can_fail, jax.tree.leaves(tree))):
        groups[jax.typeof(leaf) if leaf.size <= _SMALL_LEAF else at].append(leaf)
    found = [fails(_joined(group)) for group in groups.values()]
    return jnp.stack(found).any() if found else jnp.bool_(False)


def _joined(leaves: list[Any]) -> Any:
    """One array that is finite just if they all are."""
    return functools.reduce(lax.add, [leaf * 0 for leaf in leaves]) if leaves[1:] else leaves[0]


def wanted(gate: Gate, failed: Any, step: Any, device: Any = None) -> Any:
    """Whether ``failed`` holds and ``gate`` agrees. Chains are numbered as for ``snapshot``."""
    return _wanted_p.bind(failed, step, emit.device() if device is None else device, gate=gate)


def _answer(gate: Gate, question: Array) -> Array:
    failed, steps, devices = question.reshape(3, -1)
    found = np.zeros(len(failed), np.int32)
    for lane in np.flatnonzero(failed).tolist():
        found[lane] = gate(int(devices[lane]) * len(failed) + lane, int(steps[lane]))
    return found


def _run_eagerly(*operands: Any, gate: Gate) -> Any:
    with jax.transfer_guard("allow"):
        question = np.array([np.ravel(each) for each in operands], np.int32)
        return jnp.asarray(_answer(gate, question).reshape(np.shape(operands[0])) != 0)


@jax.transfer_guard("allow")
def _batch(operands: Sequence[Any], axes: Sequence[int | None], gate: Gate) -> tuple[Any, int]:
    return _wanted_p.bind(*emit.as_lanes(operands, axes), gate=gate), 0


def _lower(ctx: Any, *operands: Any, gate: Gate) -> Any:
    def program(failed: Any, *others: Any) -> Any:
        def asked() -> Any:
            parts = [packing.whole(each).astype(np.int32).ravel() for each in (failed, *others)]
            answer = ask(lambda words: _answer(gate, words), failed.size, jnp.concatenate(parts))
            return answer.reshape(failed.shape) != 0

        return failed & lax.cond(
            packing.any_kept(failed), asked, lambda: np.zeros(failed.shape, bool)
        )

    return mlir.lower_fun(program, multiple_results=False)(ctx, *operands)


_wanted_p.def_impl(_run_eagerly)
dispatch.calls_back(_wanted_p, lambda failed, *_, gate: failed)
batching.primitive_batchers[_wanted_p] = _batch
lanes.guards[_wanted_p] = lanes.by_flag(0)
mlir.register_lowering(_wanted_p, _lower, cacheable=False)
