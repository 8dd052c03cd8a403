"""This module lets a step's small rows leave as one more output of it, and not by a callback.

The step then packs them at every call, kept or not, and the writer's thread sorts that out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from monitor_client.buffering.row_buffer import same_everywhere
from monitor_client.recording.packed import WORD_BYTES, CallSite
from monitor_client.tracing import packing, sites, versions
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.loops import unmarked
from monitor_client.tracing.versions import Code, Values
from monitor_client.tracing.walker import Walker
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array

# Of one call's rows. Larger ones take a callback, on the steps that keep them.
_SELDOM_KEPT_BYTES = 16 * KIB
_ALWAYS_KEPT_BYTES = MIB


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Rows:
    lines: Any
    site: CallSite = field(metadata={"static": True})


_Gathered: TypeAlias = tuple[_Rows, ...]


@jax.tree_util.register_static
class RowLayout:
    """The layout of that output. It is static, so each compiled step returns its own."""

    def __init__(self, made: _Gathered) -> None:
        self.sites: Sequence[CallSite] = [each.site for each in made]
        self.keys = frozenset(site.key for site in self.sites)
        self._ends = np.cumsum([each.lines.size for each in made])
        self.nbytes = int(self._ends[-1]) * WORD_BYTES

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        parts = np.split(np.array([words for (words,) in calls]), self._ends[:-1], axis=1)
        pairs = zip(self.sites, parts, strict=True)
        return [part.reshape(len(calls), -1, site.words) for site, part in pairs]


def gather_rows(code: Code) -> tuple[Values, RowLayout | None, Any]:
    """Runs a jaxpr without arguments. Returns its outputs, and the layout and words of its rows."""
    uses = list(_uses(code, True))
    # Calls under one name must keep their order, so they all go the same way.
    keys = {site.key for site, _ in uses} - {site.key for site, fits in uses if not fits}
    outputs, made = _Gatherer(keys).run(code, ())
    if not made:
        return outputs, None, None
    return outputs, RowLayout(made), jnp.concatenate([packing.whole(m.lines).ravel() for m in made])


def _uses(code: Code, reachable: bool) -> Iterator[tuple[CallSite, bool]]:
    """Each call's site, and whether its rows can leave as an output."""
    for eqn in code.eqns:
        if eqn.primitive is emit_p:
            site = eqn.params["site"]
            size = eqn.invars[2].aval.size * site.words * WORD_BYTES  # type: ignore[union-attr]
            most = _ALWAYS_KEPT_BYTES if site.always_kept else _SELDOM_KEPT_BYTES
            yield site, reachable and 0 < size <= most
        elif eqn.effects:
            known = eqn.primitive in (*versions.CALLS, primitives.cond_p) or versions.is_shard_map(
                eqn
            )
            enterable = known and sites.is_plain(eqn) and not versions.is_recomputation(eqn)
            for jaxpr in versions.inner_jaxprs(unmarked(eqn)[1]):
                yield from _uses(jaxpr, reachable and enterable)


class _Gatherer(Walker[_Gathered]):
    def __init__(self, keys: set[tuple[bool, str]]) -> None:
        self._keys = keys

    def enters(self, eqn: JaxprEqn) -> bool:
        return any(site.key in self._keys for site in sites.call_sites(eqn))

    def equation(
        self, eqn: JaxprEqn, operands: Values, state: _Gathered, ranges: frozenset[Var]
    ) -> tuple[Values, _Gathered]:
        if not self.enters(eqn):
            return self.operation(eqn, operands, state)
        if eqn.primitive is emit_p:
            step, chain, keep, *leaves = operands
            lines = packing.pack(step, chain, keep, leaves, eqn.params["numbered"])
            return [], (*state, _Rows(same_everywhere(lines), eqn.params["site"]))
        bodies = [partial(self.run, body, ()) for body in versions.bodies(eqn)]
        if eqn.primitive is primitives.cond_p:
            outputs, made = _switch(operands[0], bodies, operands[1:])
        elif versions.is_shard_map(eqn):
            outputs, made = versions.shard_map_with_extras(eqn, bodies[0], operands)
        elif eqn.primitive is primitives.jit_p and any(map(any, versions.jit_shardings(eqn))):
            given, wanted = versions.jit_shardings(eqn)
            sharded = jax.jit(bodies[0], in_shardings=tuple(given), out_shardings=(wanted, None))
            outputs, made = sharded(*operands)
        else:
            outputs, made = bodies[0](*operands)
        return outputs, state + made


def _switch(index: Any, bodies: list[Any], operands: Values) -> tuple[Values, _Gathered]:
    """Each branch gives blank lines, which keep nothing, for those of the others."""
    shapes = [jax.eval_shape(body, *operands)[1] for body in bodies]

    def branch(taken: int, *operands: Any) -> tuple[Values, _Gathered]:
        outputs, own = bodies[taken](*operands)
        blank = partial(jax.tree.map, lambda lines: jnp.zeros(lines.shape, lines.dtype))
        made = [own if at == taken else blank(each) for at, each in enumerate(shapes)]
        return outputs, sum(made, ())

    return lax.switch(index, [partial(branch, at) for at in range(len(bodies))], *operands)  # type: ignore[no-any-return]
