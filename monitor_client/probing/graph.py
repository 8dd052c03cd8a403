"""A jaxpr as one graph, in which a value can be followed forwards and backwards.

Calls are dissolved. Where a value crosses the border of a loop, a ``cond`` or a ``shard_map``, an
operation of our own joins its two sides: one of ``BORDERS``.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from monitor_client.tracing import jax_internals
from monitor_client.tracing.jax_internals import Code, ScanForm, WhileForm
from monitor_client.tracing.walker import unmarked

ENTER, CARRY, ITERATE, LEAVE = "<enter>", "<carry>", "<iterate>", "<leave>"
BORDERS = {ENTER, CARRY, ITERATE, LEAVE}
"""``ITERATE`` takes a slice of a scan's xs. ``CARRY`` takes its first value, and then its next."""

COPIES = {"convert_element_type", "copy", "copy_p", "stop_gradient", "name", "reduce_precision"}
COPIES |= jax_internals.PLACING
"""They leave every element in its place."""
VIEWS = COPIES | {"transpose", "reshape", "squeeze", "expand_dims", "broadcast_in_dim"}
ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "neg", "select_n"}
ELEMENTWISE = ARITHMETIC | {"abs", "sign", "max", "min", "clamp", "square", "integer_pow", "pow"}
ELEMENTWISE |= {"sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc"}
ELEMENTWISE |= {"atan", "asinh", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"}
PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated", "gather"}

Place: TypeAlias = tuple[int, ...]
"""The identities of an equation and of those around it, since calls can share one jaxpr."""


def place_of(eqns: Iterable[JaxprEqn]) -> Place:
    return tuple(map(id, eqns))


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    maker: "Operation | None" = None
    users: list["Operation"] = field(default_factory=list)
    number: Any = None
    """Its value, if it is a scalar that the jaxpr spells out."""
    is_constant: bool = False
    """Whether it is one number throughout, which is made of such scalars alone."""
    after_backward: bool = False
    """Whether it depends on a backward pass, other than that of an earlier iteration."""
    found_at: tuple[Place, int] | None = None
    """The outermost equation that returns it, and its position among the outputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.floating)


@dataclass(eq=False, repr=False)
class Operation:
    name: str
    eqns: tuple[JaxprEqn, ...]
    """Its equation is the last, and each holds the next."""
    inputs: list[Value]
    outputs: list[Value]
    order: int
    is_backward: bool
    """What ``checkpoint`` computes again counts too: the first time is enough."""

    @property
    def eqn(self) -> JaxprEqn:
        return self.eqns[-1]

    @property
    def place(self) -> Place:
        return place_of(self.eqns)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def takes_one(self) -> bool:
        """Whether it takes one matrix from a stack, as ``weights[i]`` does."""
        if self.name not in ("slice", "dynamic_slice"):
            return self.name == ITERATE
        stack = self.inputs[0].shape
        return len(stack) > 2 and stack[0] > 1 and self.output.shape == (1, *stack[1:])

    @property
    def full_inputs(self) -> list[Value]:
        """Without those that it spreads over a larger output, such as a bias or a rate."""
        if self.name in BORDERS or self.name == "all_gather":
            return self.inputs
        return [each for each in self.inputs if each.size >= self.output.size]


class Graph:
    def __init__(self, code: Code) -> None:
        self.operations: list[Operation] = []
        self.lengths: dict[Place, int] = {}
        """Of each scan."""
        self.arguments = list(map(Value, jax_internals.argument_types(code)))
        self.results = self._add(code, self.arguments, (), False)

    def _add(
        self, code: Code, arguments: list[Value], outer: tuple[JaxprEqn, ...], backward: bool
    ) -> list[Value]:
        jaxpr = jax_internals.opened(code)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, jax_internals.constants(code), strict=True):
            known[var] = _given(var.aval, value)

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [_given(x.aval, x.val) if isinstance(x, Literal) else known[x] for x in atoms]

        for eqn in jaxpr.eqns:
            eqns = (*outer, eqn)
            is_backward = backward or jax_internals.is_transposed(eqn)
            outputs = self._equation(eqns, read(eqn.invars), is_backward)
            for at, (var, value) in enumerate(zip(eqn.outvars, outputs, strict=True)):
                known[var], value.found_at = value, (place_of(eqns), at)
        return read(jaxpr.outvars)

    def _equation(
        self, eqns: tuple[JaxprEqn, ...], operands: list[Value], backward: bool
    ) -> list[Value]:
        eqn = eqns[-1]
        primitive, params = unmarked(eqn)

        def operation(name: str, inputs: Sequence[Value], variables: Sequence[Any]) -> list[Value]:
            outputs = [Value(var.aval) for var in variables]
            made = Operation(name, eqns, list(inputs), outputs, len(self.operations), backward)
            self.operations.append(made)
            keeps = name in VIEWS or name in ELEMENTWISE or name == ENTER
            for value in inputs:
                value.users.append(made)
            for value in outputs:
                value.maker = made
                value.is_constant = keeps and all(each.is_constant for each in inputs)
                value.after_backward = backward or any(each.after_backward for each in inputs)
            return outputs

        def run(body: Code, *groups: tuple[str, list[Value]]) -> list[Value]:
            given = [(name, value) for name, values in groups for value in values]
            pairs = zip(given, jax_internals.opened(body).invars, strict=True)
            inner = [operation(name, [value], [var])[0] for (name, value), var in pairs]
            results = self._add(body, inner, eqns, backward)
            carries = (each.maker for each in inner if each.maker and each.maker.name == CARRY)
            for carry, following in zip(carries, results, strict=False):
                carry.inputs.append(following)
                following.users.append(carry)
            return results

        if primitive in jax_internals.CALLS:
            return self._add(jax_internals.bodies(eqn)[0], operands, eqns, backward)
        if primitive is primitives.scan_p:
            form = ScanForm.of(params)
            self.lengths[place_of(eqns)] = form.length
            consts, carry, xs = jax_internals.scan_operands(operands, params)
            results = [run(form.body, (ENTER, consts), (CARRY, carry), (ITERATE, xs))]
        elif primitive is primitives.while_p:
            _, consts, carry = jax_internals.while_operands(operands, params)
            results = [run(WhileForm.of(params).body, (ENTER, consts), (CARRY, carry))]
        elif primitive is primitives.cond_p:
            results = [run(body, (ENTER, operands[1:])) for body in jax_internals.bodies(eqn)]
        elif jax_internals.is_shard_map(eqn):
            results = [run(jax_internals.bodies(eqn)[0], (ENTER, operands))]
        else:
            return operation(primitive.name, operands, eqn.outvars)
        return [
            operation(LEAVE, inner, [var])[0]
            for var, *inner in zip(eqn.outvars, *results, strict=True)
        ]


def _given(aval: Any, value: Any) -> Value:
    """A literal, or a constant of the jaxpr."""
    if np.ndim(value) or isinstance(value, jnp.ndarray):  # reading that would wait for the device
        return Value(aval)
    return Value(aval, number=value, is_constant=True)


def reach(
    starts: Iterable[Value], following: Callable[[Value], Iterable[Value]]
) -> Iterator[Value]:
    """``starts`` and all that can be reached from them, the nearest first."""
    seen = dict.fromkeys(starts)
    waiting = deque(seen)
    while waiting:
        yield (value := waiting.popleft())
        for each in following(value):
            if each not in seen:
                seen[each] = None
                waiting.append(each)


def forward_users(value: Value) -> list[Operation]:
    return [user for user in value.users if user.outputs and not user.is_backward]
