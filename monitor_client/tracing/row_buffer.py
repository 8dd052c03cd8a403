"""The buffer of rows that a loop carries. Each call site has a track of lines in it.

The loop sends it to the host after each block of iterations. The host answers with the length of
the next block, so that blocks follow the clock.

On an accelerator every line is written, kept or not, since the host would wait for a branch.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from monitor_client.recording.packed import KEEP, WORD_BYTES, CallSite
from monitor_client.tracing import bundles, packing, programs, stopping, via_callback
from monitor_client.tracing.via_callback import Target, ask
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array

BLOCK_BYTES = MIB
SMALL_TRACK_BYTES = 16 * KIB
"""Six of them stay under the size at which io_callback can hang (see via_callback.py)."""
STOP = -1
"""The iterations that a library's loop is allowed once its run is asked to stop."""
_ALWAYS_PACKED_BYTES = 4 * KIB  # packing this much for nothing costs a CPU less than a branch

_LONGEST_STRETCH = 128
_ACCELERATOR_BYTES = 64 * MIB  # of a buffer that must hold each line of two stretches

UNTIMED = -1
_BLOCK_SECONDS = 0.02
_ACCELERATOR_SECONDS = 0.25  # so that only steps of 2 ms or more are too slow for a stretch
_GROWTH = 32  # at most, so that a few quick first steps cannot commit a slow loop to a long block
_MOST_ITERATIONS = 2**24
_TICK_SECONDS = 1e-5
_TICKS = 2**31  # they wrap after six hours


class Pace(NamedTuple):
    """What may end a library's loop early."""

    stoppable: bool = False
    """Whether a request to stop does."""
    limit: Callable[[int], int] | None = None
    """Is given how many iterations the loop would like to do in all, and says how many it may."""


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
    before: jax.Array
    """Iterations in earlier blocks."""


class RowBuffer:
    def __init__(
        self, bursts: dict[CallSite, int], sizes: list[int], target: Target | None, pace: Pace
    ) -> None:
        """``bursts`` has each site's most lines in an iteration, and ``sizes`` its words.

        ``target`` is None if the code is being traced, and not yet lowered.
        """
        self._target = target
        self._sites = {site: index for index, site in enumerate(bursts)}
        self._placed: dict[CallSite, CallSite] = {}
        self._bursts = [lines * site.words for site, lines in bursts.items()]
        self._sizes = sizes
        self.pace = pace
        self.on_accelerator = target is not None and not target.on_cpu

    def __contains__(self, site: CallSite) -> bool:
        return site in self._sites

    def has_room(self, state: BufferState, iterations: Any = 1) -> jax.Array:
        """Whether the block may take that many more."""
        room = state.done + (iterations - 1) < state.allowed
        for track, size, burst in zip(state.tracks, self._sizes, self._bursts, strict=True):
            room &= track.end <= size - burst * iterations
        return room  # type: ignore[no-any-return]

    @property
    def longest_stretch(self) -> int:
        """The most iterations to run without a look at the room, which must hold their lines."""
        pairs = zip(self._sizes, self._bursts, strict=True)
        return min([_LONGEST_STRETCH, *(size // burst // 2 for size, burst in pairs)])

    def count(self, state: BufferState) -> BufferState:
        """Adds an iteration, by a detour that makes the addition wait for the iteration's lines.

        When over eight operations are ready at once, XLA on CPU hands some to another thread,
        which takes longer than a tiny step. So none of ours may be ready when the step begins.
        """
        one = (state.tracks[0].end >= 0).astype(np.int32) if state.tracks else 1
        return state._replace(done=state.done + one)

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

        if self.on_accelerator:
            words = put(words)  # the next line overwrites one that was not kept
        elif size * WORD_BYTES <= _ALWAYS_PACKED_BYTES:
            words = put(words)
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
        return 0 < max(self._bursts, default=0) * WORD_BYTES <= _ALWAYS_PACKED_BYTES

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
        numbers, target = [state.done, state.stamp, state.before], self._target
        if target and target.shares_memory(words):
            allowed, stamp = via_callback.show(self._receive_apart, 2, [*numbers, *ends, *words])
        elif target and self.on_accelerator and not target.partitioned:
            left = list(map(self._send_if_wide, self._sites, state.tracks))
            header = jnp.stack([*numbers, *(each.end for each in left)])
            arrays = [header, *(each.words for each in left)]
            allowed, stamp = via_callback.transfer(self._receive, 2, arrays)
        else:
            header = lax.bitcast_convert_type(jnp.stack([*numbers, *ends]), np.uint32)
            exchange = target.exchange if target and not target.partitioned else ask
            allowed, stamp = exchange(self._receive_joined, 2, jnp.concatenate([header, *words]))
        following = BufferState((), jnp.int32(0), allowed, stamp, state.before + state.done)
        return rewound(following, state.tracks)

    def _send_if_wide(self, site: CallSite, track: Track) -> Track:
        """What is left to send of ``track``. A wide one is mostly empty, so it goes in parts."""
        if track.words.nbytes <= BLOCK_BYTES:
            return track
        burst = self._bursts[self._sites[site]]
        size = max(BLOCK_BYTES // WORD_BYTES // burst, 1) * burst

        def send_part(sent: jax.Array) -> Any:
            start = jnp.minimum(sent, track.words.size - size)
            part = lax.dynamic_slice(track.words, (start,), (size,))
            bounds = jnp.stack([sent, jnp.minimum(sent + size, track.end)]) - start
            return sent + via_callback.transfer(partial(take, site), 1, [bounds, part])[0]

        def take(site: CallSite, arrays: list[Array]) -> list[int]:
            (start, end), part = arrays
            self._deliver(site, part[start:end], 0.0)
            return [end - start]

        sent = lax.while_loop(lambda sent: sent < track.end, send_part, jnp.int32(0))
        return Track(jnp.zeros(1, np.uint32), track.end - sent)

    def _receive_joined(self, joined: Array) -> Array:
        header, *words, _ = np.split(joined, np.cumsum([3 + len(self._sites), *self._sizes]))
        return np.array(self._receive([header.view(np.int32), *words]), np.int32)

    def _receive_apart(self, arrays: list[Array]) -> tuple[int, int]:
        return self._receive([np.array(arrays[: -len(self._sites)]), *arrays[-len(self._sites) :]])

    def _receive(self, arrays: list[Array]) -> tuple[int, int]:
        done, stamp, before, *ends = arrays[0].tolist()
        seconds = seconds_since(stamp)
        for site, words, end in zip(self._sites, arrays[1:], ends, strict=True):
            if end:
                self._deliver(site, words[:end], seconds or 0.0)
        if self.pace.stoppable and stopping.is_asked():
            return STOP, timestamp()
        allowed = next_block(done, seconds, self.on_accelerator)
        if self.pace.limit:
            allowed = self.pace.limit(before + done + allowed) - before - done
        return allowed, timestamp()

    def _deliver(self, site: CallSite, words: Array, span: float) -> None:
        bundles.deliver(self._placed.get(site, site), words.reshape(-1, site.words), span)


def sizes_for(bursts: dict[CallSite, int], iterations: int | None, target: Target) -> list[int]:
    """``iterations`` bounds the loop, if anything does, so a short one gets a short buffer."""
    if not (words := [lines * site.words for site, lines in bursts.items()]):
        return []
    block = 6 * SMALL_TRACK_BYTES if target.partitioned else BLOCK_BYTES
    share = block // WORD_BYTES // len(bursts)
    least = 1
    if not (target.on_cpu or target.partitioned):
        most = _ACCELERATOR_BYTES // WORD_BYTES // sum(words)
        least = max(min(2 * _LONGEST_STRETCH, 2 * (iterations or most), most), 1)
    # Tracks of one size share their compiled kernels.
    return [max(min(share, burst * (iterations or share)), burst * least) for burst in words]


def start(sizes: list[int]) -> BufferState:
    return BufferState(_blank(sizes), *map(jnp.int32, (0, 1, UNTIMED, 0)))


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


def next_block(iterations: int, seconds: float | None, on_accelerator: bool = False) -> int:
    """How many iterations it may take, from the length and the duration of the last block."""
    if seconds is None:
        return 1
    aim, most = (
        (_ACCELERATOR_SECONDS, _LONGEST_STRETCH) if on_accelerator else (_BLOCK_SECONDS, _GROWTH)
    )
    growth = min(aim / max(seconds, _TICK_SECONDS), most)
    return min(max(int(iterations * growth), 1), _MOST_ITERATIONS)
