"""This module runs a jaxpr one operation at a time, on one device, and keeps every value.

It calls no callback, ours or the user's, and starts nothing on other devices, where it could
deadlock with the user's loop. What such an operation would have given is *unknown*, which is None.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from monitor_client.tracing import versions
from monitor_client.tracing.loops import LOOPS, unmarked
from monitor_client.tracing.versions import Code, ScanForm, Values, WhileForm
from monitor_client.tracing.walker import where_going
from monitor_core.protocol import limits

# On one device, each of these gives back its operands.
_PLACING = {"sharding_constraint", "device_put", "reshard", "mesh_cast", "pvary", "pbroadcast"}
_PLACING |= {"psum", "psum2", "psum_invariant", "pmax", "pmin"}
_PLACEMENT_PARAMS = ("sharding", "out_sharding")
_ACROSS_DEVICES = {"shard_map", "xla_pmap", "axis_index", "all_gather", "all_to_all", "ppermute"}


@dataclass(frozen=True)
class Computed:
    """The values of one jaxpr. Those inside its equations are not kept."""

    code: Code
    values: dict[Any, Any]

    def read(self, atoms: Sequence[Any]) -> Values:
        return [atom.val if isinstance(atom, Literal) else self.values[atom] for atom in atoms]

    @property
    def outputs(self) -> Values:
        return self.read(versions.opened(self.code).outvars)


@dataclass(frozen=True)
class Iteration:
    arguments: Values
    """Of the loop's body."""
    index: int
    """Into a scan's xs and ys."""
    going: Any = True
    """Under ``vmap``, the lanes of a ``while`` that took part."""


_Looped = tuple[Values | None, list[Iteration]]
"""A loop's outputs, and its iterations in the order in which they ran."""


class Runner:
    def __init__(self, abandoned: Event) -> None:
        self._abandoned = abandoned
        self._deadline = time.monotonic() + limits.REPLAY_SECONDS

    def run(self, code: Code, arguments: Values) -> Computed:
        """If ``arguments`` leave out the constants of ``code``, it takes its own."""
        inputs = versions.inputs(code)
        given = [*versions.constants(code)[: len(inputs) - len(arguments)], *arguments]
        computed = Computed(code, dict(zip(inputs, given, strict=True)))
        for eqn in versions.opened(code).eqns:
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
        if eqn.primitive.name in _PLACING:
            return operands
        if any(each is None for each in operands) or is_left_out(eqn):
            return None
        params = eqn.params | {key: None for key in _PLACEMENT_PARAMS if key in eqn.params}
        return versions.bind(eqn.primitive, operands, params)

    def body(self, eqn: JaxprEqn, operands: Values) -> tuple[Code, Values] | None:
        """What a call or a ``cond`` runs, on the last of its operands."""
        if eqn.primitive in versions.CALLS:
            return versions.bodies(eqn)[0], operands
        if eqn.primitive is primitives.cond_p and operands[0] is not None:
            return versions.bodies(eqn)[int(operands[0])], operands[1:]
        return None

    def loop(self, eqn: JaxprEqn, operands: Values) -> _Looped:
        primitive, params = unmarked(eqn)
        if primitive is primitives.scan_p:
            return self._scan(ScanForm.of(params), *versions.scan_operands(operands, params))
        return self._while(WhileForm.of(params), *versions.while_operands(operands, params))

    def _scan(self, form: ScanForm, consts: Values, carry: Values, xs: Values) -> _Looped:
        iterations, ys = [], {}
        for index in range(form.length)[:: -1 if form.reverse else 1]:
            x = [None if each is None else each[index] for each in xs]
            iterations.append(Iteration([*consts, *carry, *x], index))
            outputs = self.run(form.body, iterations[-1].arguments).outputs
            carry, ys[index] = outputs[: len(carry)], outputs[len(carry) :]
        avals = form.body.out_avals[len(carry) :]
        stacks = [_stack([ys[i][at] for i in sorted(ys)], aval) for at, aval in enumerate(avals)]
        return [*carry, *stacks], iterations

    def _while(self, form: WhileForm, for_test: Values, for_body: Values, carry: Values) -> _Looped:
        iterations: list[Iteration] = []
        while (going := self.run(form.test, [*for_test, *carry]).outputs[0]) is not None:
            if not np.any(going):
                return carry, iterations
            iterations.append(Iteration([*for_body, *carry], len(iterations), np.asarray(going)))
            carry = where_going(going, self.run(form.body, iterations[-1].arguments).outputs, carry)
        return None, []


def is_left_out(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    inside = (each for jaxpr in versions.inner_jaxprs(eqn.params) for each in jaxpr.eqns)
    return (
        bool(eqn.effects)
        or "callback" in name
        or name in _ACROSS_DEVICES
        or any(map(is_left_out, inside))
    )


def _stack(rows: Values, aval: Any) -> Any:
    if any(row is None for row in rows):
        return None
    if not isinstance(aval.dtype, np.dtype):  # keys
        return jnp.stack(rows)
    return np.array(rows, aval.dtype).reshape(len(rows), *aval.shape)
