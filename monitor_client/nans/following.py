"""This module follows one bad element of a step's output back to where it began.

It holds the values of one jaxpr at a time. To go into a call or a loop, it runs that again.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, primitives
from jax.extend.core import Literal as Constant

from monitor_client.nans import operands as blame
from monitor_client.nans.operands import ELEMENTWISE, Spot, on_host
from monitor_client.nans.running import Computed, Runner, is_left_out
from monitor_client.tracing import versions
from monitor_client.tracing.loops import LOOPS, unmarked
from monitor_client.tracing.versions import Code, ScanForm, Values, WhileForm


class Level(NamedTuple):
    """An equation, in the jaxpr that holds it."""

    code: Code
    eqn: JaxprEqn
    iteration: int | None = None
    """If it is a loop."""


@dataclass(frozen=True)
class Hop:
    """An operation that the bad value came out of."""

    levels: tuple[Level, ...]
    """From the step's own jaxpr inwards. The last is the operation."""
    element: int
    shape: tuple[int, ...]
    result: Any
    operands: Values
    """At that element, if it works on single elements. Otherwise whole, for the origin only."""

    @property
    def eqn(self) -> JaxprEqn:
        return self.levels[-1].eqn

    @property
    def eqns(self) -> list[JaxprEqn]:
        return [level.eqn for level in self.levels]


@dataclass
class Trail:
    code: Code
    output: int
    hops: list[Hop] = field(default_factory=list)
    """From the output backwards."""
    began_in: Literal["operation", "constant", "input", "unknown"] = "operation"
    """An operation is the last hop. So is one that was left out, if it is unknown."""
    input: Spot | None = None
    value: Any = None
    """Of that input, whole."""


@contextmanager
def on_the_host(x64: bool) -> Iterator[None]:
    """An accelerator would take up the replay only after the loop."""
    with (
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        jax.enable_x64(x64),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


def follow(
    code: Code, inputs: Values, suspects: Mapping[int, list[int]], abandoned: Event
) -> Trail | None:
    """None if the replay stays finite.

    ``suspects`` are the outputs that failed, each with the inputs that it may only pass on. The
    smallest is followed, since a loss is nearer to the cause than the parameters are.
    """
    runner = Runner(abandoned)
    computed = runner.run(code, inputs)
    outputs = computed.outputs
    for at in sorted(suspects, key=lambda at: (outputs[at] is None, np.size(outputs[at]))):
        element: int | None = 0
        if outputs[at] is not None:
            element = _first_bad(outputs[at], [inputs[each] for each in suspects[at]])
        if element is not None:
            trail = Trail(code, at)
            if entry := _Follower(runner, trail).back(computed, Spot(at, element), ()):
                trail.began_in, trail.input, trail.value = "input", entry, inputs[entry.array]
            return trail
    return None


def _first_bad(output: Any, passed: Values) -> int | None:
    own = on_host(output)
    bad = ~np.isfinite(own)
    for old in map(on_host, filter(lambda each: each is not None, passed)):
        bad &= (own != old) & ~(np.isnan(own) & np.isnan(old))
    return int(np.argmax(bad)) if bad.any() else None


class _Follower:
    """Each method gives the input or operand that the trail goes on to, or None where it ends."""

    def __init__(self, runner: Runner, trail: Trail) -> None:
        self._runner, self._trail = runner, trail

    def back(self, computed: Computed, bad: Spot, around: tuple[Level, ...]) -> Spot | None:
        jaxpr = versions.opened(computed.code)
        makers = {var: (eqn, at) for eqn in jaxpr.eqns for at, var in enumerate(eqn.outvars)}
        atom, element = jaxpr.outvars[bad.array], bad.element
        while not isinstance(atom, Constant) and atom in makers:
            eqn, at = makers[atom]
            if (found := self._through(computed, eqn, Spot(at, element), around)) is None:
                return None
            atom, element = eqn.invars[found.array], found.element
        inputs = jaxpr.invars if around else versions.inputs(computed.code)
        first = len(versions.constants(computed.code)) - len(jaxpr.constvars) if around else 0
        if places := [at for at, var in enumerate(inputs[first:]) if var is atom]:
            return Spot(places[0], element)
        self._trail.began_in = "constant"
        return None

    def _through(
        self, computed: Computed, eqn: JaxprEqn, bad: Spot, around: tuple[Level, ...]
    ) -> Spot | None:
        operands, levels = computed.read(eqn.invars), (*around, Level(computed.code, eqn))
        result = computed.values[eqn.outvars[bad.array]]
        if inside := self._runner.body(eqn, operands):
            found = self.back(self._runner.run(*inside), bad, levels)
            return found and Spot(found.array + len(operands) - len(inside[1]), found.element)
        if unmarked(eqn)[0] in LOOPS:
            return self._through_loop(operands, bad, levels)
        if result is None:
            return self._through_unknown(operands, levels)
        found = blame.culprit(self._runner, eqn, operands, bad)
        if eqn.primitive.name in ELEMENTWISE:
            operands = [value for _, value in blame.at_element(eqn, operands, bad.element)]
        elif found:
            operands = []
        value = on_host(np.asarray(result).flat[bad.element])[()]
        self._trail.hops.append(Hop(levels, bad.element, np.shape(result), value, operands))
        return found

    def _through_unknown(self, operands: Values, levels: tuple[Level, ...]) -> Spot | None:
        unknown = [at for at, each in enumerate(operands) if each is None]
        if unknown and not is_left_out(levels[-1].eqn):
            return Spot(unknown[0], 0)
        self._trail.hops.append(Hop(levels, 0, (), math.nan, []))
        self._trail.began_in = "unknown"
        return None

    def _through_loop(self, operands: Values, bad: Spot, levels: tuple[Level, ...]) -> Spot | None:
        eqn = levels[-1].eqn
        (primitive, params), (outputs, iterations) = unmarked(eqn), self._runner.loop(eqn, operands)
        if outputs is None:
            return self._through_unknown(operands, levels)
        if primitive is primitives.scan_p:
            body, skipped = ScanForm.of(params).body, 0
            consts, carry, _ = map(len, versions.scan_operands(operands, params))
        else:
            body = WhileForm.of(params).body
            skipped, consts, carry = map(len, versions.while_operands(operands, params))
        if bad.array >= carry:  # one of a scan's ys
            index, element = divmod(bad.element, body.out_avals[bad.array].size)
            del iterations[[each.index for each in iterations].index(index) + 1 :]
            bad = Spot(bad.array, element)
        for iteration in reversed(iterations):
            lanes = np.ravel(iteration.going)
            if not lanes[bad.element * len(lanes) // body.out_avals[bad.array].size]:
                continue
            inside = (*levels[:-1], levels[-1]._replace(iteration=iteration.index))
            if (
                found := self.back(self._runner.run(body, iteration.arguments), bad, inside)
            ) is None:
                return None
            if not consts <= found.array < consts + carry:
                row = iteration.index * body.in_avals[found.array].size * (found.array >= consts)
                return Spot(skipped + found.array, row + found.element)
            bad = Spot(found.array - consts, found.element)
        return Spot(skipped + consts + bad.array, bad.element)
