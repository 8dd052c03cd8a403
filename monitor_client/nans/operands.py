"""This module finds which element of an operation's operands made one element of its result bad.

For an operation on single elements that is plain to see. For any other it is found by trial: with
all NaNs and infinities among the operands made finite, they are put back until the result is bad
again. So one that the operation drops or masks is never blamed.
"""

import bisect
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from monitor_client.nans.running import Runner
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.versions import Values

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor igamma
    igammac imag integer_pow lgamma log log1p logistic max min mul neg pow real reduce_precision rem
    round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh""".split()  # noqa: SIM905
)
# They fail on most matrices, so a trial would prove nothing.
_FACTORISATIONS = {"cholesky", "triangular_solve", "custom_linear_solve"}
_FINITE = 0.5


class Spot(NamedTuple):
    """An element of one of several arrays, by its index in the flattened array."""

    array: int
    element: int


def on_host(value: Any) -> Any:
    """In a dtype that NumPy can test."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind not in "fciub" else array


def at_element(eqn: JaxprEqn, operands: Values, element: int) -> list[tuple[int, Any]]:
    """For an operation on single elements: each operand's element there, and its value."""
    shape, found = eqn.outvars[0].aval.shape, []  # type: ignore[attr-defined]
    index = np.unravel_index(element, shape) if shape else ()
    for operand in map(np.asarray, operands):
        own = tuple(min(at, size - 1) for at, size in zip(index, operand.shape, strict=False))
        flat = int(np.ravel_multi_index(own, operand.shape)) if own else 0
        found.append((flat, on_host(operand[own])[()]))
    return found


def culprit(runner: Runner, eqn: JaxprEqn, operands: Values, bad: Spot) -> Spot | None:
    """None if the operation itself made it bad. A NaN is blamed before an infinity."""
    if eqn.primitive.name in ELEMENTWISE:
        return _among_elements(eqn, operands, bad.element)
    arrays = {at: np.asarray(each) for at, each in enumerate(operands) if can_fail(each)}
    groups = [
        (at, np.flatnonzero(test(on_host(array))))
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
        outputs = runner.equation(eqn, [trial.get(at, each) for at, each in enumerate(operands)])
        return outputs is None or not np.isfinite(on_host(outputs[bad.array]).flat[bad.element])

    needed = 1
    if eqn.primitive.name not in _FACTORISATIONS:
        needed = bisect.bisect_left(range(count), True, key=is_bad_with)
    for at, elements in groups if needed else ():
        if needed <= len(elements):
            return Spot(at, int(elements[needed - 1]))
        needed -= len(elements)
    return None


def _among_elements(eqn: JaxprEqn, operands: Values, element: int) -> Spot | None:
    there = dict(enumerate(at_element(eqn, operands, element)))
    if eqn.primitive.name == "select_n":
        chosen = 1 + int(there[0][1])
        return Spot(chosen, there[chosen][0])
    for test in (np.isnan, np.isinf):
        for at, (own, value) in there.items():
            if test(value):
                return Spot(at, own)
    return None
