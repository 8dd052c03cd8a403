"""Summarises each leaf of a tree where it lies: its norm, its range and its histogram.

A CPU does so in a branch, on the steps that are due. On an accelerator the host would wait for that
branch, and each device would have to store its part of the whole tree for it. So there each step
makes one pass over the values, which XLA joins to the kernels that compute them. One pass cannot
find a range and fill the bins in it, so the histogram of a large leaf is estimated from a sample.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from monitor_client.tracing.arguments import is_tracer
from monitor_core.protocol import limits

_BINS = 64
_SAMPLE = 8_192
_TURNS = 8


class Summary(NamedTuple):
    histogram: Any
    max: jax.Array
    min: jax.Array
    nonfinite: jax.Array
    norm: jax.Array


def is_spread(tree: Any) -> bool:
    """Whether some leaf is sharded, or else the compiler is free to shard it."""
    return any(map(_is_spread, jax.tree.leaves(tree)))


def _is_spread(leaf: Any) -> bool:
    if not is_tracer(leaf):
        return isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
    sharding = jax.typeof(leaf).sharding
    free = (sharding.mesh.shape[axis] for axis in sharding.mesh.auto_axes)
    return any(sharding.spec) or any(size > 1 for size in free)


@jax.jit
def in_a_branch(trees: Any, due: jax.Array) -> Any:
    """``trees`` with a ``Summary`` for each leaf, which means nothing unless ``due`` holds."""
    real, due = jax.tree.map(_as_real, lax.stop_gradient(trees)), in_any_lane(due)
    # In branches of their own, the leaves share their scratch memory, which each step allocates.
    return zeros_unless(due, partial(jax.tree.map, partial(_exact_if, due)), real)


@jax.custom_batching.custom_vmap
def in_any_lane(due: jax.Array) -> jax.Array:
    """If the lanes of ``vmap`` each chose for themselves, every step would run both branches."""
    return due


in_any_lane.def_vmap(lambda _, __, due: (in_any_lane(due.any()), False))


def zeros_unless(due: jax.Array, fn: Callable[[Any], Any], tree: Any) -> Any:
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, tree))
    return lax.cond(due, fn, lambda _: blank, tree)


@jax.jit
def in_one_pass(trees: Mapping[str, Any], due: jax.Array) -> Any:
    """The same without a branch. It also fills the histograms if some value is not finite."""
    trees = jax.tree.map(_as_real, lax.stop_gradient(dict(trees)))
    leaves, structure = jax.tree.flatten(trees)
    measured, ready = dict[int, Summary](), jnp.bool_(True)
    for turn in _in_turns(trees):
        # Left to itself, XLA does each kind of sum for all leaves, and stores them all meanwhile.
        own = {at: _measure(leaves[at], ready) for at in turn}
        own, ready = lax.optimization_barrier((own, ready))
        measured |= own
    found = [measured[at] for at in range(len(leaves))]
    due |= any_fails(found)
    alike: dict[object, list[int]] = {}
    for at, each in enumerate(found):
        alike.setdefault(jax.typeof(each.histogram), []).append(at)
    for places in alike.values():  # together, since each kernel has its cost
        stacked = jax.tree.map(lambda *own: jnp.stack(own), *(found[at] for at in places))
        sizes = np.array([min(leaves[at].size, 2**31 - 1) for at in places], np.int32)
        histograms = jax.vmap(_estimate, (0, 0, None))(stacked, sizes, due)
        for at, histogram in zip(places, histograms, strict=True):
            found[at] = found[at]._replace(histogram=histogram)
    return jax.tree.unflatten(structure, found)


def any_fails(summaries: Any) -> jax.Array:
    counts = [each.nonfinite for each in jax.tree.leaves(summaries, _is_summary)]
    return jnp.stack(counts).any() if counts else jnp.bool_(False)


def as_row(summaries: Any) -> Any:
    """A tree that would have more leaves than a row may keeps only the norms."""
    if len(jax.tree.leaves(summaries)) <= limits.LEAVES:
        return summaries
    return jax.tree.map(lambda each: {"norm": each.norm}, summaries, is_leaf=_is_summary)


def _is_summary(node: Any) -> bool:
    return isinstance(node, Summary)


def _in_turns(trees: Mapping[str, Any]) -> list[list[int]]:
    """The places of the leaves, in parts of like size. A weight goes with its gradient."""
    turns: dict[int, list[int]] = {}
    places = itertools.count()
    for tree in jax.tree.leaves(trees, lambda node: node is not trees):
        sizes = [leaf.size for leaf in jax.tree.leaves(tree)]
        total = sum(sizes)
        for end in itertools.accumulate(sizes):
            turns.setdefault((end - 1) * _TURNS // total, []).append(next(places))
    return list(turns.values())


def _as_real(leaf: jax.Array) -> jax.Array | None:
    """It is widened only later, since a branch would need room for the wider values."""
    if not jnp.issubdtype(leaf.dtype, jnp.number) or not leaf.size:
        return None
    return jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf


def _widened(x: jax.Array) -> jax.Array:
    return x if x.dtype == np.float64 else x.astype(np.float32)


@jax.jit
def _exact_if(due: jax.Array, leaf: jax.Array) -> Any:
    return zeros_unless(due, _exact, leaf)


def _exact(leaf: jax.Array) -> Summary:
    found = _moments(leaf)
    return found._replace(histogram=_on_any_sharding(_histogram, leaf, found.min, found.max))


@jax.jit
def _measure(leaf: jax.Array, ready: jax.Array) -> Summary:
    """It has a sample in place of its histogram. ``ready`` is true, but not until its turn."""
    leaf = jnp.where(ready, leaf, jnp.zeros_like(leaf))
    return _moments(leaf)._replace(histogram=_widened(_sample(leaf)))


def _moments(leaf: jax.Array) -> Summary:
    x = _widened(leaf)
    finite = jnp.isfinite(x)
    low, high = x.min(where=finite, initial=np.inf), x.max(where=finite, initial=-np.inf)
    return Summary(
        histogram=None,
        max=jnp.where(low <= high, high, np.nan),
        min=jnp.where(low <= high, low, np.nan),
        nonfinite=jnp.sum(~finite, dtype=np.int32),
        norm=_norm(jnp.abs(x), jnp.maximum(-low, high)),
    )


def _norm(sizes: jax.Array, largest: jax.Array) -> jax.Array:
    """Squares overflow just when training blows up, so they are summed at three scales."""
    edge = 2.0 ** (jnp.finfo(sizes.dtype).maxexp * 5 // 16)

    def at_scale(scale: float) -> jax.Array:
        scaled = jnp.minimum(sizes * scale, np.inf)  # or XLA would square the scale first
        return jnp.sqrt(jnp.sum(scaled * scaled)) / scale

    usual = jnp.where(largest < 1 / edge, at_scale(edge**2), at_scale(1.0))
    return jnp.where(largest > edge, at_scale(edge**-2), usual)


def _histogram(values: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    x, tiny = _widened(values), jnp.finfo(low.dtype).tiny
    scale = jnp.clip(jnp.maximum(-low, high), tiny, 1 / tiny)  # or the width might overflow
    width = high / scale - low / scale
    bins = jnp.clip(
        (x / scale - low / scale) / jnp.where(width > 0, width, 1) * _BINS, 0, _BINS - 1
    )
    bins = jnp.where(jnp.isfinite(x), bins, _BINS).astype(np.int32)
    return jnp.zeros(_BINS, np.int32).at[bins].add(1, mode="drop")


def _estimate(measured: Summary, size: Any, due: jax.Array) -> jax.Array:
    """The histogram of its sample, scaled so that it adds up to the count of finite values."""
    counts = _histogram(jnp.where(due, measured.histogram, np.nan), measured.min, measured.max)
    so_far, sampled = jnp.cumsum(counts), jnp.maximum(counts.sum(), 1)
    each, rest = jnp.divmod(size - measured.nonfinite, sampled)
    return jnp.diff(so_far * each + so_far * rest // sampled, prepend=0).astype(np.int32)


def _sample(leaf: jax.Array) -> jax.Array:
    """Devices each give their part of a gather, where a slice or a reshape would move the leaf."""
    if not leaf.ndim:
        return leaf[np.newaxis]
    places = np.arange(min(leaf.size, _SAMPLE))
    if leaf.size > _SAMPLE:  # a fixed stride might keep to a few columns
        places = np.sort(np.random.default_rng(0).integers(leaf.size, size=_SAMPLE))
    return _on_any_sharding(lambda x: x[np.unravel_index(places, leaf.shape)], leaf)


def _on_any_sharding(fn: Callable[..., jax.Array], leaf: jax.Array, *others: Any) -> jax.Array:
    """With explicit sharding, JAX refuses a gather or a scatter unless the compiler may decide."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return fn(leaf, *others)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        free = jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes)
        return free(leaf, *others, out_sharding=PartitionSpec())  # type: ignore[no-any-return]
