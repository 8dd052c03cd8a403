"""This module buffers a loop that we cannot rewrite, but whose carry we can add to.

The tape's shape is fixed, since the carry is made before anyone knows what will be recorded.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from monitor_client.protocol.limits import KIB
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing.buffering import tape as tapes
from monitor_client.tracing.buffering.rewriting import Rewriter
from monitor_client.tracing.buffering.tape import Tape, TapeState
from monitor_client.tracing.jaxpr import versions
from monitor_client.tracing.primitives.ask import ask
from monitor_client.tracing.primitives.emit import emit_p

# Together under the size at which io_callback can hang (see callbacks.py).
_SIZES = [16 * KIB // WORD_BYTES] * 6


def start() -> TapeState:
    return tapes.start(_SIZES)


def record(state: TapeState, calls: Callable[[], None], last: Any) -> TapeState:
    """One iteration's ``calls``: the same each time, and each under a name of its own.

    Rows that do not fit the tape take the plain path. The tape is sent when ``last`` holds.
    JAX sees no effect in it, so the caller must use the result, and wait for the loop to end.
    """
    code = jax.make_jaxpr(lambda: _record(state, calls, last))()
    outputs = _quiet_p.bind(*code.consts, code=_Code(code))
    return jax.tree.unflatten(jax.tree.structure(state), outputs)  # type: ignore[no-any-return]


def _record(state: TapeState, calls: Callable[[], None], last: Any) -> TapeState:
    code = jax.make_jaxpr(calls)()
    lines: Counter[CallSite] = Counter()
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            lines[eqn.params["site"]] += eqn.invars[2].aval.size
    small = [(site, n) for site, n in lines.items() if 0 < n * site.words <= _SIZES[0]]
    bursts = dict(small[: len(_SIZES)])
    used, spare = state.tracks[: len(bursts)], state.tracks[len(bursts) :]
    tape = Tape(bursts, _SIZES[: len(bursts)], ask)
    _, state = Rewriter(tape).run(code, state._replace(tracks=used))
    state = state._replace(done=state.done + 1)
    state = lax.cond(tape.has_room(state) & ~last, lambda state: state, tape.send, state)
    return state._replace(tracks=state.tracks + spare)


class _Code:
    """A jaxpr that JAX does not look into, whose constants are the primitive's operands."""

    def __init__(self, code: Any) -> None:
        self.outputs = list(code.out_avals)
        self._jaxpr = versions.with_constants(code, [None] * len(code.consts))  # they are tracers

    def __call__(self, *operands: Any) -> Any:
        return jaxpr_as_fun(versions.with_constants(self._jaxpr, operands))()


# A jitted function with effects is dispatched in Python, at about 50 µs for each of its arrays.
# Where a library calls one for each iteration, that would cost more than all the rest.
_quiet_p = Primitive("jax_monitor_carried")
_quiet_p.multiple_results = True
_quiet_p.def_impl(lambda *operands, code: code(*operands))
_quiet_p.def_abstract_eval(lambda *_, code: code.outputs)
mlir.register_lowering(
    _quiet_p, lambda ctx, *operands, code: mlir.lower_fun(code)(ctx, *operands), cacheable=False
)
