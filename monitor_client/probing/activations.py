"""Follows a product to its layer's output, and on to the activation.

An activation is not known by its name, which the jaxpr has lost. It is any function that works
element by element and bends. A unit is off, or saturated, where that function is flat.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.probing.graph import (
    ARITHMETIC,
    BORDERS,
    COPIES,
    ELEMENTWISE,
    ENTER,
    LEAVE,
    VIEWS,
    Operation,
    Value,
    forward_users,
    reach,
)
from monitor_client.tracing import jax_internals

FLAT = 0.0099
"""Of the steepest slope. It is just under a leaky ReLU's, through which a unit still learns."""

_BENDS = {"max", "min", "clamp", "select_n", "tanh", "logistic", "erf", "erfc", "log1p", "atan"}
_BENDS |= {"expm1", "asinh"}  # not exp or square, which softmax and the norms have
_POOLS = {"reduce_window_max", "reduce_window_sum"}


class Units(NamedTuple):
    """Where a layer's units lie among the elements of an array. No reshape changes that."""

    number: int
    stride: int

    @classmethod
    def along(cls, shape: Sequence[int], axes: Sequence[int]) -> Self | None:
        """None unless the axes are neighbours."""
        first, last = min(axes, default=len(shape)), max(axes, default=len(shape))
        number = math.prod(shape[axis] for axis in axes)
        is_whole = number == math.prod(shape[first : last + 1])
        return cls(number, math.prod(shape[last + 1 :])) if is_whole else None

    def axes(self, shape: Sequence[int]) -> list[int] | None:
        """None if they share an axis with the examples."""
        span = range(self.stride, self.stride * self.number)
        found = [axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) in span]
        return found if math.prod(shape[axis] for axis in found) == self.number else None

    def after(self, user: Operation, shape: Sequence[int]) -> "Units | None":
        """In the output of an operation, whose input has ``shape``."""
        if user.name != "transpose" and user.output.size == math.prod(shape):
            return self
        axes = self.axes(shape)
        if axes is None or user.name not in ("transpose", LEAVE, *_POOLS):
            return None
        if len(user.output.shape) != len(shape):
            return None
        if user.name == "transpose":
            axes = list(map(jax_internals.permutation(user.eqn).index, axes))
        return Units.along(user.output.shape, axes)


def output_of(product: Operation) -> Value:
    """The product, with the bias if one is added."""

    def views(value: Value) -> list[Value]:
        users = forward_users(value)
        return [u.output for u in users if u.name in VIEWS and u.output.size == value.size]

    viewed = list(reach([product.output], views))
    for value in viewed:
        for user in forward_users(value):
            if user.name == "add" and any(map(_is_bias, user.inputs)):
                return user.output
    sums = (each for each in viewed if each.maker and "psum" in each.maker.name)
    return next(sums, product.output)


def _is_bias(value: Value) -> bool:
    while value.maker and (value.maker.name in VIEWS or value.maker.name in BORDERS):
        value = value.maker.inputs[0]
    return value.maker is None


@dataclass(frozen=True)
class Activation:
    input: Value
    units: Units
    outputs: tuple[Value, ...]
    """Those of its values that the model goes on with."""

    def is_sloped(self, x: Any) -> Any:
        """For each element of its input. ReLU's corner counts as off."""
        steepest = self._slope(jnp.linspace(-8, 8, 257, dtype=np.float32)).max()
        return ~(self._slope(x.astype(np.float32) - np.float32(1e-20)) < FLAT * steepest)

    def _slope(self, x: Any) -> Any:
        return sum(map(jnp.abs, jax.jvp(self._apply, (x,), (jnp.ones_like(x),))[1]))

    def _apply(self, x: Any) -> list[Any]:
        """In float32, and at the shape of ``x``."""
        known = {self.input: x}

        def compute(value: Value) -> Any:
            if value not in known:
                dtype = np.float32 if value.is_float else value.aval.dtype
                if (maker := value.maker) is None:
                    known[value] = jnp.full_like(x, value.number, dtype)
                elif maker.name in ELEMENTWISE or maker.name == "stop_gradient":
                    operands = list(map(compute, maker.inputs))
                    eqn = maker.eqn
                    (known[value],) = jax_internals.bind(eqn.primitive, operands, eqn.params)
                else:
                    known[value] = compute(maker.inputs[0]).astype(dtype)
            return known[value]

        return list(map(compute, self.outputs))


def after(
    product: Operation, units: Units, output: Value, hidden: Container[Value]
) -> Activation | None:
    """The first one. ``hidden`` are the values that lead to a layer.

    After a last layer it must come at once. Whatever bends later belongs to the loss.
    """
    is_hidden = product.output in hidden
    found = {product.output: units}

    def onward(value: Value) -> Iterator[Value]:
        for user in forward_users(value):
            passes = user.name in VIEWS or user.output is output
            if is_hidden:
                passes = passes or user.name in ARITHMETIC | _POOLS | {ENTER, LEAVE}
                passes = passes and user.output in hidden
            if passes and (moved := found[value].after(user, value.shape)):
                found.setdefault(user.output, moved)
                yield user.output

    for value in reach([product.output], onward):
        outputs = [each for each in _bent(value) if not is_hidden or each in hidden]
        if outputs and value.found_at:
            return Activation(value, found[value], tuple(outputs))
    return None


def _bent(start: Value) -> list[Value]:
    """The last values that are made of ``start`` and constants alone, and with a bend."""
    bends, inside = {start: False}, set()
    waiting = forward_users(start)
    while waiting:
        user = waiting.pop()
        own = [each for each in user.inputs if not each.is_constant]
        if user not in inside and user.name in ELEMENTWISE | COPIES and bends.keys() >= set(own):
            inside.add(user)
            bends[user.output] = user.name in _BENDS or any(bends[each] for each in own)
            waiting += forward_users(user.output)
    ends = (v for v in bends if not (users := forward_users(v)) or not inside.issuperset(users))
    return [value for value in ends if bends[value] and value.is_float]
