"""This module finds a function's outermost loops, and says what their carries hold."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from monitor_client.tracing import versions
from monitor_client.tracing.loops import Loop, unmarked
from monitor_client.tracing.versions import Code

_SUPPOSED_ITERATIONS = 1_000  # of a while, when loops are compared
_LEAVES_SHOWN = 100
_HANDING_ON = {
    *("convert_element_type", "copy", "reshape", "squeeze", "stop_gradient"),
    *("nonbatchable", "nondifferentiable", "nondifferentiable_backward"),  # Equinox's
}

Turn = tuple[JaxprEqn, int]
"""An equation, and which of its bodies to enter."""
_Labels = dict[Var, str]


@dataclass(frozen=True)
class FoundLoop:
    eqn: JaxprEqn
    loop: Loop
    route: tuple[Turn, ...]
    """From the top to the loop. The last turn is the loop itself."""
    starts: _Labels
    ends: _Labels

    @property
    def work(self) -> int:
        length = self.loop.length
        return _equations(self.eqn) * (_SUPPOSED_ITERATIONS if length is None else length)

    @property
    def title(self) -> str:
        length = self.loop.length
        kind = "a while_loop" if length is None else f"a loop of {length:,} iterations"
        return f"{kind} at {place}" if (place := _place(self.eqn)) else kind

    def carry(self) -> list[str]:
        """A line for each leaf."""
        body, carry = versions.opened(self.loop.body), self.loop.carry(self.eqn.invars)
        makers = {var: eqn for eqn in body.eqns for var in eqn.outvars}
        made = [_look_up(makers, var) for var in body.outvars[: len(carry)]]
        places = [list(filter(None, map(_place, each))) for each in made]
        lines = []
        for index, (first, last) in enumerate(zip(carry, self.eqn.outvars, strict=False)):
            hints = [f"starts as {label}" for label in _look_up(self.starts, first)]
            hints += [f"ends as {label}" for label in _look_up(self.ends, last)]
            if not hints and places.count(places[index]) == 1:  # a shared place tells nothing
                hints = [f"set at {place}" for place in places[index]]
            shape = f"{last.aval.dtype}{list(last.aval.shape)}"  # type: ignore[attr-defined]
            lines.append(f"{index:>4}  {shape:<18} {', '.join(hints)}".rstrip())
        if len(lines) > _LEAVES_SHOWN:
            lines[_LEAVES_SHOWN:] = [f"      and {len(lines) - _LEAVES_SHOWN:,} more"]
        return lines


def loops(
    code: Code,
    arguments: Sequence[str | None],
    results: Sequence[str | None],
    route: tuple[Turn, ...] = (),
) -> Iterator[FoundLoop]:
    """``arguments`` and ``results`` name the last of the jaxpr's inputs, and its outputs."""
    jaxpr = versions.opened(code)
    starts = _labels(reversed(versions.inputs(code)), reversed(arguments))
    ends = _labels(jaxpr.outvars, results)
    copies = [pair for eqn in jaxpr.eqns for pair in _copies(eqn)]
    for original, copy in copies:
        starts |= _labels([copy], _look_up(starts, original))
    for original, copy in reversed(copies):
        ends |= _labels([original], _look_up(ends, copy))
    for eqn in jaxpr.eqns:
        if loop := Loop.of(eqn):
            yield FoundLoop(eqn, loop, (*route, (eqn, 0)), starts, ends)
        for branch, body in enumerate(versions.bodies(eqn)):
            operands = [next(iter(_look_up(starts, var)), None) for var in eqn.invars]
            outputs = [ends.get(var) for var in eqn.outvars]
            yield from loops(body, operands, outputs, (*route, (eqn, branch)))


def _copies(eqn: JaxprEqn) -> Iterator[tuple[Any, Var]]:
    """The operands that ``eqn`` just hands on, each with the output that it becomes."""
    if eqn.primitive.name in _HANDING_ON:
        yield from zip(eqn.invars, eqn.outvars, strict=False)
    for body in map(versions.opened, versions.bodies(eqn)):
        origins = dict(zip(reversed(body.invars), reversed(eqn.invars), strict=False))
        for original, copy in (pair for inner in body.eqns for pair in _copies(inner)):
            origins.update((copy, origin) for origin in _look_up(origins, original))
        for inner, outer in zip(body.outvars, eqn.outvars, strict=True):
            yield from ((origin, outer) for origin in _look_up(origins, inner))


def _place(eqn: JaxprEqn) -> str:
    return os.path.basename(versions.source_line(eqn))


def _labels(atoms: Any, labels: Any) -> _Labels:
    pairs = zip(atoms, labels, strict=False)
    return {atom: label for atom, label in pairs if label and isinstance(atom, Var)}


def _look_up(table: dict[Var, Any], atom: Any) -> list[Any]:
    return [table[atom]] if isinstance(atom, Var) and atom in table else []


def _equations(eqn: JaxprEqn) -> int:
    inside = versions.inner_jaxprs(unmarked(eqn)[1])
    return 1 + sum(_equations(inner) for jaxpr in inside for inner in jaxpr.eqns)
