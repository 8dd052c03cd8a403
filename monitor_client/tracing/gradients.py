"""Records the gradient that flows back through a value, and changes no derivative.

A ``custom_vjp`` would do, but it forbids forward mode. So the value's tangent goes through a linear
primitive that does nothing, and whose transpose records.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from monitor_client.tracing import emit
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.lanes import guards, only_if, with_recording_rule

_Record = Callable[[Any, Any], None]

_tap_p = Primitive("jax_monitor_gradient")
_tap_p.multiple_results = True


def tapped(value: Any, options: Any, record: _Record) -> Any:
    """``value``. A backward pass calls ``record`` with its gradient, and with ``options``."""
    (leaves, tree), (given, form) = jax.tree.flatten(value), jax.tree.flatten(options)
    places = [at for at, leaf in enumerate(leaves) if is_tracer(leaf) and can_fail(leaf)]
    if not places:
        return value
    traced = [at for at, each in enumerate(given) if is_tracer(each)]
    known, blanks = _placed(given, traced, [None] * len(traced)), [None] * len(leaves)

    def receive(own: Sequence[Any], gradients: Sequence[Any]) -> None:
        gradient = jax.tree.unflatten(tree, _placed(blanks, places, gradients))
        record(gradient, jax.tree.unflatten(form, _placed(known, traced, own)))

    @jax.custom_jvp
    @with_recording_rule
    def identity(own: list[Any], values: list[Any]) -> list[Any]:
        return values

    @identity.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        own, values = primals
        return values, _tap_p.bind(*own, *tangents[1], receive=receive, options=len(own), lanes=0)

    same = identity([given[at] for at in traced], [leaves[at] for at in places])
    return jax.tree.unflatten(tree, _placed(leaves, places, same))


def _placed(old: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(at, each) for at, each in enumerate(old)]


def _pass_on(*operands: Any, options: int, **_: Any) -> list[Any]:
    return list(operands[options:])


def _transpose(cotangents: Any, *operands: Any, receive: Any, options: int, lanes: int) -> Any:
    for _ in range(lanes):
        receive = jax.vmap(receive)
    receive(list(operands[:options]), [ad.instantiate_zeros(each) for each in cotangents])
    pairs = zip(operands[options:], cotangents, strict=True)
    return [None] * options + [c if ad.is_undefined_primal(x) else None for x, c in pairs]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], lanes: int, **params: Any) -> Any:
    outputs = _tap_p.bind(*emit.as_lanes(operands, axes), lanes=lanes + 1, **params)
    return outputs, [0] * len(outputs)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return _tap_p.bind(*primals, **params), _pass_on(*tangents, **params)


def _guard(running: Any, operands: list[Any], params: dict[str, Any]) -> Any:
    """``running`` becomes one more option."""

    def receive(own: Sequence[Any], gradients: Sequence[Any]) -> None:
        only_if(own[0], lambda: params["receive"](own[1:], gradients))

    in_lanes = lax.broadcast(running, operands[-1].shape[: params["lanes"]])
    return [in_lanes, *operands], params | {"receive": receive, "options": params["options"] + 1}


_tap_p.def_impl(_pass_on)
_tap_p.def_abstract_eval(_pass_on)
ad.primitive_jvps[_tap_p] = _jvp
ad.primitive_transposes[_tap_p] = _transpose
batching.primitive_batchers[_tap_p] = _batch
guards[_tap_p] = _guard
mlir.register_lowering(_tap_p, lambda _, *operands, **params: _pass_on(*operands, **params))
