"""Finds the values that a step only passes on or counts up, without running it.

An output that is an input passed on has not turned NaN, even if it holds one: ``best_loss`` begins
at infinity, and a history is often filled with NaN before it is written. And since the wrapper is
not told the step, it looks for an integer that the step records under, or adds 1 to.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from monitor_client.recording.packed import CallSite
from monitor_client.tracing import jax_internals
from monitor_client.tracing.emit import emit_p
from monitor_client.tracing.jax_internals import Code

_PASSING = {"select_n", "min", "max", "dynamic_update_slice", "scatter", "convert_element_type"}
_PASSING |= {"copy", "copy_p", "stop_gradient", "sharding_constraint", "pvary"}

_STEP_NAMES = ("monitored_steps", r"step|iter|(^|/)(i|t|it|k|idx|index)$", "count")
"""What an integer that counts the steps may be called, the likeliest first."""
OTHER_COUNTS = re.compile(
    "rng|seed|epoch|mini_step|gradient_step|inner_opt_state|notfinite", re.IGNORECASE
)
"""NNX counts its random draws. Optax counts failures, and the rarer updates of MultiSteps."""


class InputPlus(NamedTuple):
    """An input of the jaxpr, plus a whole number. With no input, just that number."""

    source: int | None
    plus: int = 0


_Sources = frozenset[InputPlus]


class Dataflow:
    def __init__(self, code: Code) -> None:
        self.recorded_steps: list[tuple[CallSite, InputPlus]] = []
        """The steps that its calls of ``snapshot`` and ``progress`` are given."""
        self._avals: list[Any] = [var.aval for var in jax_internals.inputs(code)]
        own = [frozenset([InputPlus(at)]) for at in range(len(self._avals))]
        self._outputs = self._follow(code, own)
        self._shapes = [_form(var.aval) for var in jax_internals.opened(code).outvars]

    def passed_to(self, output: int) -> list[int]:
        """The inputs whose elements may come out in the same places."""
        found = (each.source for each in self._outputs[output] if not each.plus)
        alike = (
            at for at in found if at is not None and _form(self._avals[at]) == self._shapes[output]
        )
        return sorted(alike)

    def counters(self) -> list[int]:
        """The integer inputs that come out one higher."""
        found = {each.source for own in self._outputs for each in own if each.plus == 1}
        return sorted(at for at in found if at is not None and is_index(self._avals[at]))

    def _follow(self, code: Code, given: Sequence[_Sources]) -> list[_Sources]:
        inputs = jax_internals.inputs(code)
        known = dict(zip(inputs[len(inputs) - len(given) :], given, strict=True))

        def read(atom: Any) -> _Sources:
            if isinstance(atom, Literal):
                return frozenset([InputPlus(None, int(atom.val))] if is_index(atom.aval) else [])
            return known.get(atom, frozenset())

        for eqn in jax_internals.opened(code).eqns:
            outputs = self._through(eqn, [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, outputs, strict=False))
        return [read(atom) for atom in jax_internals.opened(code).outvars]

    def _through(self, eqn: JaxprEqn, operands: list[_Sources]) -> list[_Sources]:
        name = eqn.primitive.name
        if eqn.primitive is emit_p and eqn.params["site"].kind != "counted":
            if len(operands[0]) == 1:
                (step,) = operands[0]
                site = eqn.params["site"]
                self.recorded_steps.append((site, step._replace(plus=step.plus + site.step_offset)))
        elif eqn.primitive in jax_internals.CALLS or name == "cond":
            given = operands[1:] if name == "cond" else operands
            each = [self._follow(body, given) for body in jax_internals.bodies(eqn)]
            return [frozenset().union(*same) for same in zip(*each, strict=True)]
        elif name in _PASSING:
            return [frozenset().union(*operands[name == "select_n" :])]
        elif name == "add":
            for term, other in (operands, operands[::-1]):
                if len(term) == 1 and (number := next(iter(term))).source is None:
                    return [frozenset(InputPlus(x.source, x.plus + number.plus) for x in other)]
        return []


def recorded_step(
    flow: Dataflow, slots: Sequence[int | None], integers: dict[int, str], from_python: bool
) -> InputPlus | None:
    """The step under which the call records rows or progress. Its source is a slot.

    ``slots`` has the slot of each of the jaxpr's inputs, and ``integers`` the paths of the slots
    that hold an integer. The user's own rows come before a library's, which may count otherwise,
    and before bars.
    """

    def doubts(recorded: tuple[CallSite, InputPlus]) -> tuple[bool, ...]:
        site, (source, _) = recorded
        slot = None if source is None else slots[source]
        is_other = slot is not None and bool(OTHER_COUNTS.search(integers.get(slot, "")))
        return is_other, site.kind == "progress", site.tag is not None

    for _, (source, plus) in sorted(flow.recorded_steps, key=doubts):
        if source is not None and slots[source] is not None:
            return InputPlus(slots[source], plus)
        if source is None and from_python:  # in compiled code, a fixed step is no loop's
            return InputPlus(None, plus)
    return None


def step_counter(
    flow: Dataflow, slots: Sequence[int | None], integers: dict[int, str], from_python: bool
) -> InputPlus | None:
    """A guess at the step: an integer that is named like one, or that the call adds 1 to."""
    counting = {slots[at] for at in flow.counters()}
    counters = {slot: path for slot, path in integers.items() if slot in counting}
    traced = {slot: path for slot, path in integers.items() if slot in slots}
    for candidates, needs_a_name in (
        (counters, True),
        (traced, True),
        (counters, False),
        (traced, from_python),
    ):
        if (found := likeliest_step(candidates, needs_a_name)) is not None:
            return InputPlus(found)
    return None


def likeliest_step(integers: dict[int, str], needs_a_name: bool) -> int | None:
    paths = {slot: path for slot, path in integers.items() if not OTHER_COUNTS.search(path)}
    for pattern in _STEP_NAMES:
        if named := [slot for slot, path in paths.items() if re.search(pattern, path)]:
            return named[0]
    return next(iter(paths)) if len(paths) == 1 and not needs_a_name else None


def is_index(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and aval.shape == ()


def _form(aval: Any) -> object:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)
