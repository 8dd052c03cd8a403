"""How often one call of the program that is being compiled can run each of its snapshots.

The host sees only a stream of callbacks. With these counts it can tell a ``scan`` over layers,
whose rows at one step all count, from a step that Python has called twice.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jax.extend.core import Jaxpr, primitives

from monitor_client.recording.packed import CallSite, CompiledSite
from monitor_client.tracing import jax_internals
from monitor_client.tracing.jax_internals import ScanForm
from monitor_client.tracing.walker import unmarked


class _Use(NamedTuple):
    site: CallSite
    runs: float
    copies: int
    """In the compiled code, where XLA may run them in any order."""


class _Program:
    def __init__(self, jaxpr: Jaxpr | None) -> None:
        self.uses = _uses(jaxpr, {}) if jaxpr else {}
        self.copies: Counter[str] = Counter()
        for use in self.uses.values():
            self.copies[use.site.name] += use.copies


_programs: WeakKeyDictionary[Jaxpr, _Program] = WeakKeyDictionary()


def placed(site: CallSite, lanes: int, devices: int, in_order: bool = False) -> CallSite:
    """For a lowering rule: ``site``, with its place in the program.

    ``devices`` is how many may record the same chain. If its rows come ``in_order``, they come
    together with those of all equal sites.
    """
    if (jaxpr := jax_internals.program_being_lowered()) is None:
        program = _Program(None)
    elif (program := _programs.get(jaxpr)) is None:  # type: ignore[assignment]
        program = _programs[jaxpr] = _Program(jaxpr)
    own = [program.uses.get(id(site))]
    if in_order:
        own = [use for use in program.uses.values() if use.site == site]
    runs = sum(use.runs for use in own if use) or math.inf
    disorder = 0 if in_order else max(program.copies[site.name] - 1, 0)
    return replace(site, compiled=CompiledSite(program, id(site), runs * devices, lanes, disorder))


def _uses(jaxpr: Jaxpr, known: dict[Jaxpr, dict[int, _Use]]) -> dict[int, _Use]:
    """By the ``id`` of their site, since the calls of an unrolled loop have equal sites."""
    if jaxpr in known:
        return known[jaxpr]
    found: dict[int, _Use] = {}
    for eqn in jaxpr.eqns:
        primitive, params = unmarked(eqn)
        bodies = jax_internals.inner_jaxprs(params)
        inner = [use for each in bodies for use in _uses(each, known).values()]
        if isinstance(site := params.get("site"), CallSite):
            inner.append(_Use(site, 1, 1))
        times, copies = (math.inf if primitive is primitives.while_p else 1), 1
        if primitive is primitives.scan_p:
            form = ScanForm.of(params)
            times, copies = form.length, form.unroll + form.left_over
        for site, runs, made in inner if times else ():
            _, runs_before, made_before = found.get(id(site), (site, 0, 0))
            found[id(site)] = _Use(site, runs_before + times * runs, made_before + copies * made)
    known[jaxpr] = found
    return found
