"""Replays a step on the host, and follows one bad element of its output back to where it began.

The replay runs the jaxpr one operation at a time, on one device. It holds the values of one jaxpr
at a time: to go into a call or a loop, it runs that again.

It calls no callback, ours or the user's, and starts nothing on other devices, where it could
deadlock with the user's loop. What such an operation would have given is *unknown*, which is None.
"""

import bisect
import math
import time
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from monitor_client.tracing import jax_internals
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.jax_internals import Code, ScanForm, Values, WhileForm
from monitor_client.tracing.walker import LOOPS, unmarked, where_going
from monitor_core.protocol import limits

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor igamma
    igammac imag integer_pow lgamma log log1p logistic max min mul neg pow real reduce_precision rem
    round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh""".split()  # noqa: SIM905
)
# They fail on most matrices, so a trial would prove nothing.
_FACTORISATIONS = {"cholesky", "triangular_solve", "custom_linear_solve"}
_FINITE = 0.5


class Position(NamedTuple):
    """An element of one of several arrays, by its index in the flattened array."""

    array: int
    element: int


# Running a jaxpr


@dataclass(frozen=True)
class _Computed:
    """The values of one jaxpr. Those inside its equations are not kept."""

    code: Code
    values: dict[Any, Any]

    def read(self, atoms: Sequence[Any]) -> Values:
        return [atom.val if isinstance(atom, Literal) else self.values[atom] for atom in atoms]

    @property
    def outputs(self) -> Values:
        return self.read(jax_internals.opened(self.code).outvars)


@dataclass(frozen=True)
class _Iteration:
    arguments: Values
    """Of the loop's body."""
    index: int
    """Into a scan's xs and ys."""
    going: Any = True
    """Under ``vmap``, the lanes of a ``while`` that took part."""


_Looped = tuple[Values | None, list[_Iteration]]
"""A loop's outputs, and its iterations in the order in which they ran."""


class _Interpreter:
    def __init__(self, abandoned: Event) -> None:
        self._abandoned = abandoned
        self._deadline = time.monotonic() + limits.REPLAY_SECONDS

    def run(self, code: Code, arguments: Values) -> _Computed:
        """If ``arguments`` leave out the constants of ``code``, it takes its own."""
        inputs = jax_internals.inputs(code)
        given = [*jax_internals.constants(code)[: len(inputs) - len(arguments)], *arguments]
        computed = _Computed(code, dict(zip(inputs, given, strict=True)))
        for eqn in jax_internals.opened(code).eqns:
            outputs = self.equation(eqn, computed.read(eqn.invars))
            computed.values.update(
                zip(eqn.outvars, outputs or [None] * len(eqn.outvars), strict=True)
            )
        return computed

    def equation(self, eqn: JaxprEqn, operands: Values) -> Values | None:
        if self._abandoned.is_set():
            raise InterruptedError("the process was interrupted")
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"it took over {limits.REPLAY_SECONDS:.0f} s")
        if inside := self.body(eqn, operands):
            return self.run(*inside).outputs
        if unmarked(eqn)[0] in LOOPS:
            return self.loop(eqn, operands)[0]
        if eqn.primitive.name in jax_internals.PLACING:
            return operands
        if any(each is None for each in operands) or _is_left_out(eqn):
            return None
        return jax_internals.bind(
            eqn.primitive, operands, jax_internals.without_sharding(eqn.params)
        )

    def body(self, eqn: JaxprEqn, operands: Values) -> tuple[Code, Values] | None:
        """What a call or a ``cond`` runs, on the last of its operands."""
        if eqn.primitive in jax_internals.CALLS:
            return jax_internals.bodies(eqn)[0], operands
        if eqn.primitive is primitives.cond_p and operands[0] is not None:
            return jax_internals.bodies(eqn)[int(operands[0])], operands[1:]
        return None

    def loop(self, eqn: JaxprEqn, operands: Values) -> _Looped:
        primitive, params = unmarked(eqn)
        if primitive is primitives.scan_p:
            return self._scan(ScanForm.of(params), *jax_internals.scan_operands(operands, params))
        return self._while(WhileForm.of(params), *jax_internals.while_operands(operands, params))

    def _scan(self, form: ScanForm, consts: Values, carry: Values, xs: Values) -> _Looped:
        iterations, ys = [], {}
        for index in range(form.length)[:: -1 if form.reverse else 1]:
            x = [None if each is None else each[index] for each in xs]
            iterations.append(_Iteration([*consts, *carry, *x], index))
            outputs = self.run(form.body, iterations[-1].arguments).outputs
            carry, ys[index] = outputs[: len(carry)], outputs[len(carry) :]
        avals = form.body.out_avals[len(carry) :]
        stacks = [_stack([ys[i][at] for i in sorted(ys)], aval) for at, aval in enumerate(avals)]
        return [*carry, *stacks], iterations

    def _while(self, form: WhileForm, for_test: Values, for_body: Values, carry: Values) -> _Looped:
        iterations: list[_Iteration] = []
        while (going := self.run(form.test, [*for_test, *carry]).outputs[0]) is not None:
            if not np.any(going):
                return carry, iterations
            iterations.append(_Iteration([*for_body, *carry], len(iterations), np.asarray(going)))
            carry = where_going(going, self.run(form.body, iterations[-1].arguments).outputs, carry)
        return None, []


def _is_left_out(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    inside = (each for jaxpr in jax_internals.inner_jaxprs(eqn.params) for each in jaxpr.eqns)
    return (
        bool(eqn.effects)
        or "callback" in name
        or name in jax_internals.ACROSS_DEVICES
        or any(map(_is_left_out, inside))
    )


def _stack(rows: Values, aval: Any) -> Any:
    if any(row is None for row in rows):
        return None
    if not isinstance(aval.dtype, np.dtype):  # keys
        return jnp.stack(rows)
    return np.array(rows, aval.dtype).reshape(len(rows), *aval.shape)


# Following a bad element back through it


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
    def dtype(self) -> Any:
        return self.eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]

    @property
    def eqns(self) -> list[JaxprEqn]:
        return [level.eqn for level in self.levels]


@dataclass
class Trail:
    """The way of a bad value, from one of the step's outputs back to its origin."""

    code: Code
    output: int
    hops: list[Hop] = field(default_factory=list)
    """From the output backwards."""
    began_in: typing.Literal["operation", "constant", "input", "unknown"] = "operation"
    """For ``operation`` and ``unknown``, the last hop is the operation in question."""
    input: Position | None = None
    value: Any = None
    """Of that input, whole."""


@contextmanager
def on_the_host(x64: bool) -> Iterator[None]:
    """The settings for a replay. An accelerator would start on it only after the user's loop."""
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
    interpreter = _Interpreter(abandoned)
    computed = interpreter.run(code, inputs)
    outputs = computed.outputs
    for at in sorted(suspects, key=lambda at: (outputs[at] is None, np.size(outputs[at]))):
        element: int | None = 0
        if outputs[at] is not None:
            element = _first_bad(outputs[at], [inputs[each] for each in suspects[at]])
        if element is not None:
            trail = Trail(code, at)
            if entry := _Follower(interpreter, trail).back(computed, Position(at, element), ()):
                trail.began_in, trail.input, trail.value = "input", entry, inputs[entry.array]
            return trail
    return None


def _first_bad(output: Any, passed: Values) -> int | None:
    own = as_numpy(output)
    bad = ~np.isfinite(own)
    for old in map(as_numpy, filter(lambda each: each is not None, passed)):
        bad &= (own != old) & ~(np.isnan(own) & np.isnan(old))
    return int(np.argmax(bad)) if bad.any() else None


class _Follower:
    """Each method gives the input or operand that the trail goes on to, or None where it ends."""

    def __init__(self, interpreter: _Interpreter, trail: Trail) -> None:
        self._interpreter, self._trail = interpreter, trail

    def back(
        self, computed: _Computed, bad: Position, around: tuple[Level, ...]
    ) -> Position | None:
        jaxpr = jax_internals.opened(computed.code)
        makers = {var: (eqn, at) for eqn in jaxpr.eqns for at, var in enumerate(eqn.outvars)}
        atom, element = jaxpr.outvars[bad.array], bad.element
        while not isinstance(atom, Literal) and atom in makers:
            eqn, at = makers[atom]
            if (found := self._through(computed, eqn, Position(at, element), around)) is None:
                return None
            atom, element = eqn.invars[found.array], found.element
        inputs = jaxpr.invars if around else jax_internals.inputs(computed.code)
        first = len(jax_internals.constants(computed.code)) - len(jaxpr.constvars) if around else 0
        if places := [at for at, var in enumerate(inputs[first:]) if var is atom]:
            return Position(places[0], element)
        self._trail.began_in = "constant"
        return None

    def _through(
        self, computed: _Computed, eqn: JaxprEqn, bad: Position, around: tuple[Level, ...]
    ) -> Position | None:
        operands, levels = computed.read(eqn.invars), (*around, Level(computed.code, eqn))
        result = computed.values[eqn.outvars[bad.array]]
        if inside := self._interpreter.body(eqn, operands):
            found = self.back(self._interpreter.run(*inside), bad, levels)
            return found and Position(found.array + len(operands) - len(inside[1]), found.element)
        if unmarked(eqn)[0] in LOOPS:
            return self._through_loop(operands, bad, levels)
        if result is None:
            return self._through_unknown(operands, levels)
        found = _bad_operand(self._interpreter, eqn, operands, bad)
        if eqn.primitive.name in ELEMENTWISE:
            operands = [value for _, value in _at_element(eqn, operands, bad.element)]
        elif found:
            operands = []
        value = as_numpy(np.asarray(result).flat[bad.element])[()]
        self._trail.hops.append(Hop(levels, bad.element, np.shape(result), value, operands))
        return found

    def _through_unknown(self, operands: Values, levels: tuple[Level, ...]) -> Position | None:
        unknown = [at for at, each in enumerate(operands) if each is None]
        if unknown and not _is_left_out(levels[-1].eqn):
            return Position(unknown[0], 0)
        self._trail.hops.append(Hop(levels, 0, (), math.nan, []))
        self._trail.began_in = "unknown"
        return None

    def _through_loop(
        self, operands: Values, bad: Position, levels: tuple[Level, ...]
    ) -> Position | None:
        eqn = levels[-1].eqn
        (primitive, params), (outputs, iterations) = (
            unmarked(eqn),
            self._interpreter.loop(eqn, operands),
        )
        if outputs is None:
            return self._through_unknown(operands, levels)
        if primitive is primitives.scan_p:
            body, skipped = ScanForm.of(params).body, 0
            consts, carry, _ = map(len, jax_internals.scan_operands(operands, params))
        else:
            body = WhileForm.of(params).body
            skipped, consts, carry = map(len, jax_internals.while_operands(operands, params))
        if bad.array >= carry:  # one of a scan's ys
            index, element = divmod(bad.element, body.out_avals[bad.array].size)
            del iterations[[each.index for each in iterations].index(index) + 1 :]
            bad = Position(bad.array, element)
        for iteration in reversed(iterations):
            lanes = np.ravel(iteration.going)
            if not lanes[bad.element * len(lanes) // body.out_avals[bad.array].size]:
                continue
            inside = (*levels[:-1], levels[-1]._replace(iteration=iteration.index))
            found = self.back(self._interpreter.run(body, iteration.arguments), bad, inside)
            if found is None:
                return None
            if not consts <= found.array < consts + carry:
                row = iteration.index * body.in_avals[found.array].size * (found.array >= consts)
                return Position(skipped + found.array, row + found.element)
            bad = Position(found.array - consts, found.element)
        return Position(skipped + consts + bad.array, bad.element)


# Finding the operand at fault in one operation


def as_numpy(value: Any) -> Any:
    """In a dtype that NumPy can test."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind not in "fciub" else array


def _at_element(eqn: JaxprEqn, operands: Values, element: int) -> list[tuple[int, Any]]:
    """For an operation on single elements: each operand's element there, and its value."""
    shape, found = eqn.outvars[0].aval.shape, []  # type: ignore[attr-defined]
    index = np.unravel_index(element, shape) if shape else ()
    for operand in map(np.asarray, operands):
        own = tuple(min(at, size - 1) for at, size in zip(index, operand.shape, strict=False))
        flat = int(np.ravel_multi_index(own, operand.shape)) if own else 0
        found.append((flat, as_numpy(operand[own])[()]))
    return found


def _bad_operand(
    interpreter: _Interpreter, eqn: JaxprEqn, operands: Values, bad: Position
) -> Position | None:
    """The operand's element that made ``bad`` so, or None if the operation itself did.

    A NaN is blamed before an infinity. Unless the operation is elementwise, it is found by trial:
    all NaNs and infinities among the operands are made finite, and put back until the result is bad
    again. So one that the operation drops or masks is never blamed.
    """
    if eqn.primitive.name in ELEMENTWISE:
        return _bad_elementwise_operand(eqn, operands, bad.element)
    arrays = {at: np.asarray(each) for at, each in enumerate(operands) if can_fail(each)}
    groups = [
        (at, np.flatnonzero(test(as_numpy(array))))
        for test in (np.isnan, np.isinf)
        for at, array in arrays.items()
    ]
    if not (count := sum(len(elements) for _, elements in groups)):
        return None

    def is_bad_with(restored: int) -> bool:
        trial = {at: array.copy() for at, array in arrays.items()}
        for at, elements in groups:
            trial[at].reshape(-1)[elements[max(restored, 0) :]] = _FINITE
            restored -= len(elements)
        outputs = interpreter.equation(
            eqn, [trial.get(at, each) for at, each in enumerate(operands)]
        )
        return outputs is None or not np.isfinite(as_numpy(outputs[bad.array]).flat[bad.element])

    needed = 1
    if eqn.primitive.name not in _FACTORISATIONS:
        needed = bisect.bisect_left(range(count), True, key=is_bad_with)
    for at, elements in groups if needed else ():
        if needed <= len(elements):
            return Position(at, int(elements[needed - 1]))
        needed -= len(elements)
    return None


def _bad_elementwise_operand(eqn: JaxprEqn, operands: Values, element: int) -> Position | None:
    there = dict(enumerate(_at_element(eqn, operands, element)))
    if eqn.primitive.name == "select_n":
        chosen = 1 + int(there[0][1])
        return Position(chosen, there[chosen][0])
    for test in (np.isnan, np.isinf):
        for at, (own, value) in there.items():
            if test(value):
                return Position(at, own)
    return None
