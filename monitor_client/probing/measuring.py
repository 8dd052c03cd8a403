"""Rebuilds a step so that it returns only the statistics of its layers.

Each statistic is gathered in a *total*, with an element for each layer of a weight. The walker
carries the totals through loops, so that all microbatches, or all times of an RNN, count.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from monitor_client.probing.activations import Activation
from monitor_client.probing.graph import Operation, Place, Value
from monitor_client.probing.layers import Weight
from monitor_client.tracing import jax_internals, packing
from monitor_client.tracing.jax_internals import Code, ScanForm, Values
from monitor_client.tracing.via_callback import is_question
from monitor_client.tracing.walker import Loop, Walker

STATISTICS = (
    "weight_rms",
    "grad_rms",
    "update_ratio",
    "update_lost",
    "output_rms",
    "output_max",
    "dead",
)

_JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "output_norm": jnp.hypot,
    "output_size": jnp.add,
    "output_max": jnp.maximum,
    "alive": jnp.logical_or,
    "grad_norm": jnp.hypot,
    "grad_size": jnp.add,
    "update_sum": jnp.add,
    "lost_sum": jnp.add,
    "output": lambda _, latest: latest,
}

_Totals: TypeAlias = dict[str, Any]
_State: TypeAlias = list[_Totals]


@dataclass(frozen=True)
class _Tap:
    weight: int
    read: Callable[[Values, Values], _Totals]
    """It is given an equation's operands and outputs."""
    picks: tuple[Operation, ...] | None
    """Those that say which layer it reads. None if it reads all of the weight's."""


class CannotFollowError(Exception):
    """Its text is for the user."""


class Measured(NamedTuple):
    statistics: Any
    """A row for each of ``STATISTICS``, and a column for each layer of each weight."""
    outputs: dict[str, Any]
    """By the layer's label."""


def measure(code: Code, weights: Sequence[Weight], keep: set[str], arguments: Values) -> Measured:
    """``keep`` has the labels of the layers whose outputs are wanted."""
    taps: defaultdict[Place, list[_Tap]] = defaultdict(list)
    for at, weight in enumerate(weights):
        for place, read, picks in _taps(weight, not keep.isdisjoint(weight.labels)):
            taps[place].append(_Tap(at, read, picks))
    empty = [_empty(weight, not keep.isdisjoint(weight.labels)) for weight in weights]
    results, state = _Measurer(taps).run(code, empty, *arguments)
    columns = []
    outputs: dict[str, Any] = {}
    for weight, totals in zip(weights, state, strict=True):
        new = None if weight.update.result is None else results[weight.update.result]
        columns.append(_statistics(weight, totals, arguments[weight.position], new))
        kept = ((at, label) for at, label in enumerate(weight.labels) if label in keep)
        outputs |= {label: totals["output"][at] for at, label in kept}
    return Measured(jnp.concatenate(columns, axis=1), outputs)


def _empty(weight: Weight, keep: bool) -> _Totals:
    use, count = weight.uses[0], weight.count
    totals: _Totals = dict.fromkeys(
        _JOINS.keys() - {"alive", "output"}, np.zeros(count, np.float32)
    )
    if use.activation:
        totals["alive"] = np.zeros((count, use.activation.units.number), bool)
    if keep:
        totals["output"] = jnp.zeros((count, *use.output.shape), use.output.aval.dtype)
    return totals


def _taps(weight: Weight, keep: bool) -> list[tuple[Place, Any, tuple[Operation, ...] | None]]:
    def on(value: Value, read: Callable[[Any], _Totals]) -> tuple[Place, Any]:
        assert value.found_at
        place, at = value.found_at
        return place, lambda _, outputs: read(outputs[at])

    taps: list[tuple[Place, Any, tuple[Operation, ...] | None]] = []
    first = weight.uses[0]
    for use in weight.uses:
        taps.append((*on(use.output, _of_output), use.picks))
        if use.activation:
            taps.append((*on(use.activation.input, _of_units(use.activation)), use.picks))
    if keep:
        taps.append((*on(first.output, lambda x: {"output": x}), first.picks))
    if gradient := weight.update.gradient:
        taps.append((*on(gradient, functools.partial(_of_gradient, weight)), None))
    if weight.update.addition:
        addition, side = weight.update.addition
        sign = -1 if addition.name == "sub" else 1
        read = lambda x, _: _of_update(weight, _wide(x[1 - side]), sign * _wide(x[side]))
        taps.append((addition.place, read, None))
    return taps


def _of_output(x: Any) -> _Totals:
    norm, largest = _norm(_wide(x), None)
    return {"output_norm": norm, "output_max": largest, "output_size": np.float32(x.size)}


def _of_units(activation: Activation) -> Callable[[Any], _Totals]:
    def read(x: Any) -> _Totals:
        sloped, units = activation.is_sloped(x), activation.units
        if (axes := units.axes(x.shape)) is None:
            sloped, axes = sloped.reshape(-1, units.number, units.stride), [1]
        others = [axis for axis in range(sloped.ndim) if axis not in axes]
        return {"alive": packing.whole(sloped.any(others)).ravel()}

    return read


def _of_gradient(weight: Weight, x: Any) -> _Totals:
    norm = _by_layer(weight, lambda x, axes: _norm(x, axes)[0], _wide(x))
    return {"grad_norm": norm, "grad_size": np.float32(x.size / weight.count)}


def _of_update(weight: Weight, old: Any, update: Any) -> _Totals:
    lost = _rounded(old + update, weight) == _rounded(old, weight)
    size = jnp.broadcast_to(jnp.abs(update), lost.shape) if update.ndim == 0 else jnp.abs(update)
    return {
        "update_sum": _by_layer(weight, jnp.sum, size),
        "lost_sum": _by_layer(weight, jnp.sum, jnp.where(lost, size, 0)),
    }


def _statistics(weight: Weight, totals: _Totals, old: Any, new: Any) -> Any:
    def norm(x: Any) -> Any:
        return _by_layer(weight, lambda x, axes: _norm(x, axes)[0], x)

    old = _rounded(_wide(old), weight)
    before, zero = norm(old), np.zeros(weight.count, np.float32)
    moved = zero if new is None else norm(_rounded(_wide(new), weight) - old)
    found = {
        "weight_rms": before / np.float32(math.sqrt(old.size / weight.count)),
        "grad_rms": _ratio(totals["grad_norm"], jnp.sqrt(totals["grad_size"])),
        "update_ratio": _ratio(moved, jnp.where(before == 0, moved, before)),
        "update_lost": _ratio(totals["lost_sum"], totals["update_sum"]),
        "output_rms": _ratio(totals["output_norm"], jnp.sqrt(totals["output_size"])),
        "output_max": totals["output_max"],
        "dead": zero,
    }
    if "alive" in totals:  # a layer in a branch that was not taken has had no example
        off = (~totals["alive"]).mean(axis=1, dtype=np.float32)
        found["dead"] = jnp.where(totals["output_size"] > 0, off, 0)
    return jnp.stack([found[name] for name in STATISTICS])


def _wide(x: Any) -> Any:
    return jnp.asarray(x, np.float64 if x.dtype == np.float64 else np.float32)


def _rounded(x: Any, weight: Weight) -> Any:
    """As the weight's dtype holds it. XLA may skip the rounding of a cast, but not this."""
    form = jnp.finfo(weight.source.argument.aval.dtype)
    # With a narrower exponent, it would also flush the numbers that float16 keeps as subnormal.
    return (
        x if form.dtype == x.dtype else lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, form.nmant)
    )


def _ratio(a: Any, b: Any) -> Any:
    return a / jnp.where(b == 0, 1, b)


def _norm(x: Any, axes: tuple[int, ...] | None) -> tuple[Any, Any]:
    """And the largest size. Squares of a vanishing gradient would be 0, if they were not scaled."""
    largest = jnp.max(jnp.abs(x), axes, keepdims=True)
    scale = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1)
    norm = scale * jnp.sqrt(jnp.sum(jnp.square(x / scale), axes, keepdims=True))
    return jnp.squeeze(norm, axes).astype(np.float32), jnp.squeeze(largest, axes).astype(np.float32)


def _by_layer(weight: Weight, reduce: Callable[[Any, Any], Any], x: Any) -> Any:
    """Reduces an array that is laid out as the weight, to a number for each of its layers."""
    axis = weight.source.axis
    if not weight.source.picks:
        return reduce(x, None).astype(np.float32)[None]
    if x.shape[axis] != weight.count:
        x, axis = jnp.moveaxis(x, axis, 0).reshape(weight.count, -1), 0
    others = tuple(other for other in range(x.ndim) if other != axis)
    return packing.whole(reduce(x, others).astype(np.float32))


class _Measurer(Walker[Any]):
    """Leaves out what only has an effect, such as a snapshot or a print. The step does that."""

    def __init__(self, taps: dict[Place, list[_Tap]]) -> None:
        self._taps = taps
        self._picks = {x.place for own in taps.values() for tap in own for x in tap.picks or ()}
        places = (*taps, *self._picks)
        self._around = {place[:end] for place in places for end in range(1, len(place))}
        self._place: Place = ()
        self._whiles = 0
        self._positions: dict[Place, Any] = {}
        """Which of a stack each scan or slice has taken, in the code that is being traced."""

    def enters(self, eqn: JaxprEqn) -> bool:
        """The backward pass of a ``checkpoint`` stays whole, and so saves its memory."""
        return self._place in self._around or bool(eqn.effects)

    def equation(
        self, eqn: JaxprEqn, operands: Values, state: _State, ranges: frozenset[Var]
    ) -> tuple[Values, _State]:
        if not eqn.outvars:
            return [], state
        outer, self._place = self._place, (*self._place, id(eqn))
        if self._place in self._picks and not Loop.of(eqn):
            self._positions[self._place] = jax_internals.first_taken(eqn, operands)
        if jax_internals.is_shard_map(eqn) and self.enters(eqn):
            outputs, state = self._on_each_device(eqn, operands, state)
        else:
            outputs, state = super().equation(eqn, operands, state, ranges)
        for tap in self._taps.get(self._place, ()):
            state = list(state)
            state[tap.weight] = self._joined(state[tap.weight], tap, tap.read(operands, outputs))
        self._place = outer
        return outputs, state

    def operation(self, eqn: JaxprEqn, operands: Values, state: _State) -> tuple[Values, _State]:
        """Our own questions to the host are answered with no. Each must be asked only once."""
        if not (eqn.effects and eqn.primitive.name.startswith("jax_monitor")):
            return super().operation(eqn, operands, state)
        if self._whiles and is_question(eqn):
            raise CannotFollowError("it holds a loop that only should_stop may end. Wrap its body.")
        return [jax_internals.zeros_of(var) for var in eqn.outvars], state

    def while_loop(self, loop: Loop, operands: Values, state: _State) -> tuple[Values, _State]:
        self._whiles += 1
        found = super().while_loop(loop, operands, state)
        self._whiles -= 1
        return found

    def _joined(self, totals: _Totals, tap: _Tap, read: _Totals) -> _Totals:
        if not tap.picks:
            read = read if tap.picks is None else {key: x[None] for key, x in read.items()}
            return totals | {key: _JOINS[key](totals[key], x) for key, x in read.items()}
        at = 0
        for pick in tap.picks:
            at = at * pick.inputs[0].shape[0] + self._positions[pick.place]
        old = {key: jnp.asarray(totals[key]) for key in read}
        return totals | {k: old[k].at[at].set(_JOINS[k](old[k][at], x)) for k, x in read.items()}

    def scan(self, loop: Loop, operands: Values, state: Any) -> tuple[Values, Any]:
        outputs, (state, _) = super().scan(loop, operands, (state, np.int32(0)))
        return outputs, state

    def scan_step(
        self, form: ScanForm, consts: Values, carry: Values, x: Values, state: Any
    ) -> tuple[Values, Values, Any]:
        totals, done = state
        self._positions[self._place] = form.length - 1 - done if form.reverse else done
        carry, y, totals = super().scan_step(form, consts, carry, x, totals)
        return carry, y, (totals, done + 1)

    def _on_each_device(
        self, eqn: JaxprEqn, operands: Values, state: _State
    ) -> tuple[Values, _State]:
        """Each gathers totals of its own, and those are then joined."""
        inside = {place: taps for place, taps in self._taps.items() if self._holds(place)}
        touched = {tap.weight for taps in inside.values() for tap in taps}

        def body(*operands: Any) -> tuple[Values, _State]:
            blank = lambda x: jax_internals.varying(jnp.zeros(x.shape, x.dtype))
            own: _State = [
                jax.tree.map(blank, x) if at in touched else {} for at, x in enumerate(state)
            ]
            outputs, own = self.run(jax_internals.bodies(eqn)[0], own, *operands)
            return outputs, jax.tree.map(lambda x: jax_internals.varying(x)[None], own)

        outputs, parts = jax_internals.shard_map_with_extras(eqn, body, operands)
        return outputs, [
            totals | {key: _over_devices(key, totals[key], x) for key, x in own.items()}
            for totals, own in zip(state, parts, strict=True)
        ]

    def _holds(self, place: Place) -> bool:
        return len(place) > len(self._place) and place[: len(self._place)] == self._place


def _over_devices(key: str, total: Any, parts: Any) -> Any:
    parts = packing.whole(parts)
    if key == "output":  # each device has some of the examples
        return jnp.concatenate(list(parts), axis=1) if parts.ndim > 2 else parts.swapaxes(0, 1)
    reduce = {jnp.add: jnp.sum, jnp.hypot: lambda x, axis: _norm(x, (axis,))[0]}.get(_JOINS[key])
    return _JOINS[key](total, (reduce or jnp.max)(parts, 0))
