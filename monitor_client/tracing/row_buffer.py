"""The buffer of rows that a loop carries. Each call site has a track of lines in it.

The loop sends it to the host after each block of iterations. The host answers with the length of
the next block, so that blocks follow the clock.
"""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from monitor_client.lifecycle import active
from monitor_client.recording.packed import KEEP, WORD_BYTES, CallSite
from monitor_client.tracing import packing, programs, stopping, via_callback
from monitor_client.tracing.via_callback import Target, ask
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array

BLOCK_BYTES = MIB
STOP = -1
"""The iterations that a library's loop is allowed once its run is asked to stop."""
_ALWAYS_PACKED_BYTES = 4 * KIB  # packing this much for nothing costs less than a branch

UNTIMED = -1
_BLOCK_SECONDS = 0.02
_GROWTH = 32  # at most, so that a few quick first steps cannot commit a slow loop to a long block
_MOST_ITERATIONS = 2**24
_TICK_SECONDS = 1e-5
_TICKS = 2**31  # they wrap after six hours


class Track(NamedTuple):
    words: jax.Array
    end: jax.Array
    """Where the next line goes."""


class BufferState(NamedTuple):
    tracks: tuple[Track, ...]
    done: jax.Array
    """Iterations in this block, of loops at any depth."""
    allowed: jax.Array
    stamp: jax.Array


class RowBuffer:
    def __init__(
        self, bursts: dict[CallSite, int], sizes: list[int], target: Target | None
    ) -> None:
        """``bursts`` has each site's most lines in an iteration, and ``sizes`` its words.

        ``target`` is None if the code is being traced, and not yet lowered.
        """
        self._target = target
        self._sites = {site: index for index, site in enumerate(bursts)}
        self._placed: dict[CallSite, CallSite] = {}
        self._bursts = [lines * site.words for site, lines in bursts.items()]
        self._sizes = sizes
        self._stoppable = not target and any(site.tag and site.tag.stoppable for site in bursts)

    def __contains__(self, site: CallSite) -> bool:
        return site in self._sites

    def has_room(self, state: BufferState) -> jax.Array:
        """Whether the block may take one more iteration."""
        room = state.done < state.allowed
        for track, size, burst in zip(state.tracks, self._sizes, self._bursts, strict=True):
            room &= track.end <= size - burst
        return room

    def count(self, state: BufferState) -> BufferState:
        """Adds an iteration, by a detour that makes the addition wait for the iteration's lines.

        When over eight operations are ready at once, XLA on CPU hands some to another thread,
        which takes longer than a tiny step. So none of ours may be ready when the step begins.
        """
        return state._replace(done=state.done + (state.tracks[0].end >= 0).astype(np.int32))

    def write(
        self, state: BufferState, site: CallSite, operands: list[Any], numbered: bool
    ) -> BufferState:
        step, chain, keep, *leaves = operands
        index, size = self._sites[site], keep.size * site.words
        if not size:
            return state
        self._place(site, keep.size, numbered)
        kept, (words, end) = same_everywhere(packing.any_kept(keep)), state.tracks[index]

        def put(words: jax.Array) -> jax.Array:
            return _put(
                words, same_everywhere(packing.pack(step, chain, keep, leaves, numbered)), end
            )

        if size * WORD_BYTES <= _ALWAYS_PACKED_BYTES:
            words = put(words)  # the next line overwrites one that was not kept
            kept = _any_kept(words, end, keep.size, site.words)
        else:
            words = lax.cond(kept, put, lambda words: words, words)
        track = Track(words, end + size * kept.astype(np.int32))
        return state._replace(tracks=(*state.tracks[:index], track, *state.tracks[index + 1 :]))

    def _place(self, site: CallSite, lanes: int, numbered: bool) -> None:
        known = self._placed.get(site, site).compiled
        if self._target and (known is None or known.lanes < lanes):
            devices = self._target.sharing(numbered)
            self._placed[site] = programs.placed(site, lanes, devices, in_order=True)

    @property
    def has_small_lines(self) -> bool:
        return max(self._bursts) * WORD_BYTES <= _ALWAYS_PACKED_BYTES

    def scratch(self) -> tuple[Track, ...]:
        """Room for the lines of one iteration."""
        return _blank(self._bursts)

    def is_idle(self, state: BufferState) -> jax.Array:
        """Whether the block may go on, and nothing has been written."""
        idle = state.done < state.allowed
        for track in state.tracks:
            idle &= track.end == 0
        return idle

    def append(self, state: BufferState, written: BufferState) -> BufferState:
        pairs = zip(state.tracks, written.tracks, strict=True)
        tracks = (Track(_put(a.words, b.words, a.end), a.end + b.end) for a, b in pairs)
        return state._replace(tracks=tuple(tracks), done=written.done)

    def send(self, state: BufferState) -> BufferState:
        """Hands the block to the host, which says how long the next may be."""
        ends, words = [each.end for each in state.tracks], [each.words for each in state.tracks]
        numbers = [state.done, state.stamp, *ends]
        if self._target and self._target.shares_memory(words):
            allowed, stamp = via_callback.show(self._receive, 2, [*numbers, *words])
        else:
            header = lax.bitcast_convert_type(jnp.stack(numbers), np.uint32)
            exchange = self._target.exchange if self._target else ask
            allowed, stamp = exchange(self._receive_joined, 2, jnp.concatenate([header, *words]))
        return rewound(BufferState((), jnp.int32(0), allowed, stamp), state.tracks)

    def _receive_joined(self, joined: Array) -> Array:
        header, *words = np.split(joined, np.cumsum([2 + len(self._sites), *self._sizes[:-1]]))
        return np.array(self._receive([*header.view(np.int32), *words]), np.int32)

    def _receive(self, arrays: list[Array]) -> tuple[int, int]:
        done, stamp, *ends = map(int, arrays[: -len(self._sites)])
        seconds = seconds_since(stamp)
        for site, words, end in zip(self._sites, arrays[-len(ends) :], ends, strict=True):
            if end:
                lines = words[:end].reshape(-1, site.words)
                active.deliver(self._placed.get(site, site), lines, seconds or 0.0)
        if self._stoppable and stopping.is_asked():
            return STOP, timestamp()
        return next_block(done, seconds), timestamp()


def sizes_for(bursts: dict[CallSite, int], iterations: int | None) -> list[int]:
    """``iterations`` bounds the loop, if anything does, so a short one gets a short buffer."""
    share = BLOCK_BYTES // WORD_BYTES // len(bursts)
    words = (lines * site.words for site, lines in bursts.items())
    # Tracks of one size share their compiled kernels.
    return [max(min(share, burst * (iterations or share)), burst) for burst in words]


def start(sizes: list[int]) -> BufferState:
    return BufferState(_blank(sizes), jnp.int32(0), jnp.int32(1), jnp.int32(UNTIMED))


def rewound(state: BufferState, used: tuple[Track, ...]) -> BufferState:
    """``state``, about to write over ``used``."""
    return state._replace(tracks=tuple(Track(each.words, jnp.int32(0)) for each in used))


def _blank(sizes: list[int]) -> tuple[Track, ...]:
    return tuple(Track(jnp.zeros(size, np.uint32), jnp.int32(0)) for size in sizes)


def _any_kept(words: jax.Array, start: jax.Array, lanes: int, width: int) -> Any:
    """Read back from the buffer, so that it is ready late; see ``RowBuffer.count``."""
    lines = lax.dynamic_slice(words, (start,), (lanes * width,), allow_negative_indices=False)
    flags = lax.slice(lines, (KEEP,), (lines.size,), (width,))
    return packing.any_kept(lax.convert_element_type(flags, bool))


def _put(words: jax.Array, lines: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(words, lines.ravel(), (offset,), allow_negative_indices=False)


# Under shard_map, a value's type says over which devices it varies, and a loop's carry must keep
# its type. Each device has a buffer of its own, so for the buffer that part of the type is dropped.
_forget_p = Primitive("jax_monitor_forget_varying")
_forget_p.def_abstract_eval(lambda x: ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_forget_p, lambda _, x: [x])


def same_everywhere(x: Any) -> Any:
    return _forget_p.bind(x) if jax.sharding.get_abstract_mesh().manual_axes else x


def timestamp() -> int:
    """The time, in a form that the loop can carry. The host then needs no state for it."""
    return int(time.monotonic() / _TICK_SECONDS) % _TICKS


def seconds_since(earlier: int) -> float | None:
    return None if earlier == UNTIMED else (timestamp() - earlier) % _TICKS * _TICK_SECONDS


def next_block(iterations: int, seconds: float | None) -> int:
    """How many iterations it may take, from the length and the duration of the last block."""
    if seconds is None:
        return 1
    growth = min(_BLOCK_SECONDS / max(seconds, _TICK_SECONDS), _GROWTH)
    return min(max(int(iterations * growth), 1), _MOST_ITERATIONS)
