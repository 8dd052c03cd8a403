"""The buffer that a rewritten loop carries: for each source, an array of lines."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from monitor_client.lifecycle import active
from monitor_client.protocol.limits import KIB, MIB
from monitor_client.protocol.records import Array
from monitor_client.recording.packed import KEEP, WORD_BYTES, Source
from monitor_client.tracing import stopping
from monitor_client.tracing.buffering import pace
from monitor_client.tracing.primitives import packing
from monitor_client.tracing.primitives.ask import Answer

BLOCK_BYTES = MIB
_ALWAYS_PACKED_BYTES = 4 * KIB  # packing this much for nothing costs less than a branch


Exchange = Callable[[Answer, int, jax.Array], Any]


class Lines(NamedTuple):
    words: jax.Array
    end: jax.Array
    """Where the next line goes."""


class State(NamedTuple):
    lines: tuple[Lines, ...]
    done: jax.Array
    """Iterations in this block, of loops at any depth."""
    allowed: jax.Array
    stamp: jax.Array


class Tape:
    def __init__(self, bursts: dict[Source, int], sizes: list[int], exchange: Exchange) -> None:
        """``bursts`` has each source's most lines in an iteration, and ``sizes`` its words."""
        self._exchange = exchange
        self._sources = {source: index for index, source in enumerate(bursts)}
        self._bursts = [lines * source.words for source, lines in bursts.items()]
        self._sizes = sizes
        self._stoppable = any(source.fitter and source.fitter.stoppable for source in bursts)

    def __contains__(self, source: Source) -> bool:
        return source in self._sources

    def has_room(self, state: State) -> jax.Array:
        """Whether the block may take one more iteration."""
        room = state.done < state.allowed
        for lines, size, burst in zip(state.lines, self._sizes, self._bursts, strict=True):
            room &= lines.end <= size - burst
        return room

    def count(self, state: State) -> State:
        """Adds an iteration, by a detour that makes the addition wait for the iteration's lines.

        When over eight operations are ready at once, XLA on CPU hands some to another thread,
        which takes longer than a tiny step. So none of ours may be ready when the step begins.
        """
        return state._replace(done=state.done + (state.lines[0].end >= 0).astype(np.int32))

    def write(self, state: State, source: Source, operands: list[Any], numbered: bool) -> State:
        step, chain, keep, *leaves = operands
        index, size = self._sources[source], keep.size * source.words
        if not size:
            return state
        kept, (words, end) = same_everywhere(packing.any_kept(keep)), state.lines[index]

        def put(words: jax.Array) -> jax.Array:
            return _put(
                words, same_everywhere(packing.pack(step, chain, keep, leaves, numbered)), end
            )

        if size * WORD_BYTES <= _ALWAYS_PACKED_BYTES:
            words = put(words)  # the next line overwrites one that was not kept
            kept = _any_kept(words, end, keep.size, source.words)
        else:
            words = lax.cond(kept, put, lambda words: words, words)
        lines = Lines(words, end + size * kept.astype(np.int32))
        return state._replace(lines=(*state.lines[:index], lines, *state.lines[index + 1 :]))

    @property
    def has_small_lines(self) -> bool:
        return max(self._bursts) * WORD_BYTES <= _ALWAYS_PACKED_BYTES

    def scrap(self) -> tuple[Lines, ...]:
        """Room for the lines of one iteration."""
        return _blank(self._bursts)

    def is_idle(self, state: State) -> jax.Array:
        """Whether the block may go on, and nothing has been written."""
        idle = state.done < state.allowed
        for lines in state.lines:
            idle &= lines.end == 0
        return idle

    def append(self, state: State, written: State) -> State:
        pairs = zip(state.lines, written.lines, strict=True)
        lines = (Lines(_put(a.words, b.words, a.end), a.end + b.end) for a, b in pairs)
        return state._replace(lines=tuple(lines), done=written.done)

    def send(self, state: State) -> State:
        """Hands the block to the host, which says how long the next may be."""
        header = jnp.stack([state.done, state.stamp, *(lines.end for lines in state.lines)])
        parts = [lax.bitcast_convert_type(header, np.uint32), *(each.words for each in state.lines)]
        allowed, stamp = self._exchange(self._receive, 2, jnp.concatenate(parts))
        return rewound(State((), jnp.int32(0), allowed, stamp), state.lines)

    def _receive(self, words: Array) -> Array:
        start = 2 + len(self._sources)
        done, stamp, *ends = words[:start].view(np.int32).tolist()
        seconds = pace.seconds_since(stamp)
        for source, size, end in zip(self._sources, self._sizes, ends, strict=True):
            if end:
                lines = words[start : start + end].reshape(-1, source.words)
                active.deliver(source, lines, "block", seconds or 0.0)
            start += size
        if self._stoppable:
            stopping.end_loop_if_asked()
        return np.array([pace.next_block(done, seconds), pace.stamp()], np.int32)


def sizes_for(bursts: dict[Source, int], iterations: int | None) -> list[int]:
    """``iterations`` bounds the loop, if anything does, so a short one gets a short tape."""
    share = BLOCK_BYTES // WORD_BYTES // len(bursts)
    words = (lines * source.words for source, lines in bursts.items())
    return [burst * max(min(share // burst, iterations or share), 1) for burst in words]


def start(sizes: list[int]) -> State:
    return State(_blank(sizes), jnp.int32(0), jnp.int32(1), jnp.int32(pace.UNTIMED))


def rewound(state: State, used: tuple[Lines, ...]) -> State:
    """``state``, about to write over ``used``."""
    return state._replace(lines=tuple(Lines(lines.words, jnp.int32(0)) for lines in used))


def _blank(sizes: list[int]) -> tuple[Lines, ...]:
    return tuple(Lines(jnp.zeros(size, np.uint32), jnp.int32(0)) for size in sizes)


def _any_kept(words: jax.Array, start: jax.Array, lanes: int, width: int) -> Any:
    """Read back from the tape, so that it is ready late; see ``Tape.count``."""
    lines = lax.dynamic_slice(words, (start,), (lanes * width,), allow_negative_indices=False)
    flags = lax.slice(lines, (KEEP,), (lines.size,), (width,))
    return packing.any_kept(lax.convert_element_type(flags, bool))


def _put(words: jax.Array, lines: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(words, lines.ravel(), (offset,), allow_negative_indices=False)


# Under shard_map, a value's type says over which devices it varies, and a loop's carry must keep
# its type. Each device has a tape of its own, so for the tape that part of the type is dropped.
_forget_p = Primitive("jax_monitor_forget_varying")
_forget_p.def_abstract_eval(lambda x: ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_forget_p, lambda _, x: [x])


def same_everywhere(x: Any) -> Any:
    return _forget_p.bind(x) if jax.sharding.get_abstract_mesh().manual_axes else x
