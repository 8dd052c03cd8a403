"""This module buffers a loop that we cannot rewrite, but whose carry we can add to.

The tape's shape is fixed, since the carry is made before anyone knows what will be recorded.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from monitor_client.buffering import row_buffer as tapes
from monitor_client.buffering.rewriting import Rewriter
from monitor_client.buffering.row_buffer import BufferState, RowBuffer
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing import stopping
from monitor_client.tracing.emit import emit_p
from monitor_core.protocol.limits import KIB

# Together under the size at which io_callback can hang (see callbacks.py).
_SIZES = [16 * KIB // WORD_BYTES] * 6


def start(buffered: bool) -> BufferState:
    """If it is not ``buffered`` it has no tracks, and only carries a request to stop."""
    return tapes.start(_SIZES if buffered else [])


def is_stopped(state: BufferState) -> Any:
    return state.allowed == tapes.STOP


def record(state: BufferState, calls: Callable[[], None], last: Any) -> BufferState:
    """One iteration's ``calls``: the same each time, and each under a name of its own.

    Rows that do not fit the tape take the plain path. The tape is sent when ``last`` holds.
    """
    if not state.tracks:
        calls()
        return state._replace(allowed=jnp.where(stopping.poll(), tapes.STOP, state.allowed))
    code = jax.make_jaxpr(calls)()
    lines: Counter[CallSite] = Counter()
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            lines[eqn.params["site"]] += eqn.invars[2].aval.size
    small = [(site, n) for site, n in lines.items() if 0 < n * site.words <= _SIZES[0]]
    bursts = dict(small[: len(_SIZES)])
    used, spare = state.tracks[: len(bursts)], state.tracks[len(bursts) :]
    tape = RowBuffer(bursts, _SIZES[: len(bursts)], None)
    _, state = Rewriter(tape).run(code, state._replace(tracks=used))
    state = state._replace(done=state.done + 1)
    state = lax.cond(tape.has_room(state) & ~last, lambda state: state, tape.send, state)
    return state._replace(tracks=state.tracks + spare)
