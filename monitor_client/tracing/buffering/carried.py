"""Buffering for a loop that we cannot rewrite, but whose carry we can add to.

The tape's shape is fixed, since the carry is made before anyone knows what will be recorded.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from monitor_client.protocol.limits import KIB
from monitor_client.recording.packed import WORD_BYTES, Source
from monitor_client.tracing.asking import ask
from monitor_client.tracing.buffering import tape as tapes
from monitor_client.tracing.buffering.rewriting import Rewriter
from monitor_client.tracing.buffering.tape import State, Tape
from monitor_client.tracing.primitive import emit_p

# Together under the size at which io_callback can hang (see callbacks.py).
_SIZES = [16 * KIB // WORD_BYTES] * 6


def start() -> State:
    return tapes.start(_SIZES)


def record(state: State, calls: Callable[[], None], last: Any) -> State:
    """One iteration's ``calls``: the same each time, and each under a name of its own.

    Rows that do not fit the tape take the plain path. The tape is sent when ``last`` holds.
    """
    code = jax.make_jaxpr(calls)()
    lines: Counter[Source] = Counter()
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            lines[eqn.params["source"]] += eqn.invars[2].aval.size
    small = [(source, n) for source, n in lines.items() if 0 < n * source.words <= _SIZES[0]]
    bursts = dict(small[: len(_SIZES)])
    used, spare = state.lines[: len(bursts)], state.lines[len(bursts) :]
    tape = Tape(bursts, _SIZES[: len(bursts)], ask)
    _, state = Rewriter(tape).evaluate(code, state._replace(lines=used))
    state = state._replace(done=state.done + 1)
    state = lax.cond(tape.has_room(state) & ~last, lambda state: state, tape.send, state)
    return state._replace(lines=state.lines + spare)
