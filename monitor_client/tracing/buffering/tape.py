"""The buffer that a rewritten loop carries: one array of words, with a region for each source."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from monitor_client import active
from monitor_client.protocol.limits import KIB, MIB
from monitor_client.protocol.records import Array
from monitor_client.recording.packed import WORD_BYTES, Source
from monitor_client.tracing import packing
from monitor_client.tracing.buffering import pace
from monitor_client.tracing.callbacks import Target

BLOCK_BYTES = MIB
_ALWAYS_PACKED_BYTES = 4 * KIB  # packing this much for nothing costs less than a branch


class State(NamedTuple):
    words: jax.Array
    """A header, filled in as a block is sent, and then the regions."""
    ends: tuple[jax.Array, ...]
    """Where each region's next line goes."""
    done: jax.Array
    """Iterations in this block, of loops at any depth."""
    allowed: jax.Array
    stamp: jax.Array


class _Region(NamedTuple):
    index: int  # type: ignore[assignment]
    start: int
    limit: int
    """If the next line goes no further than here, a whole iteration fits."""


class Tape:
    def __init__(self, target: Target, bursts: dict[Source, int], iterations: int | None) -> None:
        """``iterations`` bounds the loop, if anything does, so a short one gets a short tape."""
        self._target = target
        self._regions: dict[Source, _Region] = {}
        self._size = 2 + len(bursts)
        for index, (source, lines) in enumerate(bursts.items()):
            burst = lines * source.words
            room = max(BLOCK_BYTES // WORD_BYTES // len(bursts) // burst, 1)
            room = min(room, iterations or room)
            self._regions[source] = _Region(index, self._size, self._size + (room - 1) * burst)
            self._size += room * burst

    def __contains__(self, source: Source) -> bool:
        return source in self._regions

    def start(self) -> State:
        return self._emptied(jnp.zeros(self._size, np.uint32), np.int32(1), np.int32(pace.UNTIMED))

    def has_room(self, state: State) -> jax.Array:
        room = state.done < state.allowed
        for region, end in zip(self._regions.values(), state.ends, strict=True):
            room &= end <= region.limit
        return room

    def write(self, state: State, source: Source, operands: list[Any], numbered: bool) -> State:
        step, chain, keep, *leaves = operands
        index, size = self._regions[source].index, keep.size * source.words
        if not size:
            return state
        kept, end = same_everywhere(jnp.any(keep)), state.ends[index]

        def put(words: jax.Array) -> jax.Array:
            lines = same_everywhere(packing.pack(step, chain, keep, leaves, numbered))
            return lax.dynamic_update_slice(
                words, lines.ravel(), (end,), allow_negative_indices=False
            )

        if size * WORD_BYTES <= _ALWAYS_PACKED_BYTES:
            words = put(state.words)  # the next line overwrites one that was not kept
        else:
            words = lax.cond(kept, put, lambda words: words, state.words)
        ends = (*state.ends[:index], end + size * kept.astype(np.int32), *state.ends[index + 1 :])
        return state._replace(words=words, ends=ends)

    def send(self, state: State) -> State:
        """Hands the block to the host, which says how long the next may be."""
        header = jnp.stack([state.done, state.stamp, *state.ends])
        words = lax.dynamic_update_slice(
            state.words, lax.bitcast_convert_type(header, np.uint32), (0,)
        )
        allowed, stamp = self._target.exchange(self._receive, 2, words)
        return self._emptied(words, allowed, stamp)

    def _emptied(self, words: jax.Array, allowed: Any, stamp: Any) -> State:
        ends = tuple(jnp.int32(region.start) for region in self._regions.values())
        return State(words, ends, jnp.int32(0), allowed, stamp)

    def _receive(self, words: Array) -> Array:
        done, stamp, *ends = words[: 2 + len(self._regions)].view(np.int32).tolist()
        seconds = pace.seconds_since(stamp)
        for (source, region), end in zip(self._regions.items(), ends, strict=True):
            if end > region.start:
                lines = words[region.start : end].reshape(-1, source.words)
                active.deliver(source, lines, "block", seconds or 0.0)
        return np.array([pace.next_block(done, seconds), pace.stamp()], np.int32)


# Under shard_map, a value's type says over which devices it varies, and a loop's carry must keep
# its type. Each device has a tape of its own, so for the tape that part of the type is dropped.
_forget_p = Primitive("jax_monitor_forget_varying")
_forget_p.def_abstract_eval(lambda x: ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_forget_p, lambda _, x: [x])


def same_everywhere(x: Any) -> Any:
    return _forget_p.bind(x) if jax.sharding.get_abstract_mesh().manual_axes else x
