"""A way round a fault of XLA on CPU, for a program whose only result is one large array.

XLA fuses an operation into a reduction that is its only user, and deletes it, even if it is the
program's result. It then fails with "is live and cannot be removed". That cannot happen until a
callback keeps such a reduction alive, as when a step returns ``y`` and records ``y.sum()``.

So the result gets a second user, in a branch that is never taken. Whatever stood between it and the
program's end would cost a copy. JAX has yet to say what the result is when one of our calls is
lowered. So the program's body moves into a function of its own, where JAX goes on writing it, and
the branch follows the call of that.
"""

import math
from typing import Any

import numpy as np
from jax.experimental import io_callback
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from monitor_client.tracing import versions

_FUSED_ELEMENTS = 4_096  # XLA leaves smaller reductions alone
_BODY = "jax_monitor_body"


def protect(lowering_context: Any) -> None:
    main, symbols = versions.main_function(lowering_context)
    if _BODY in symbols or len(main.type.results) != 1:
        return
    result = main.type.results[0]
    if not isinstance(result, ir.RankedTensorType) or math.prod(result.shape) < _FUSED_ELEMENTS:
        return
    at_the_end = ir.InsertionPoint(main.parent.regions[0].blocks[0])
    body = func.FuncOp(_BODY, main.type, ip=at_the_end)
    body.attributes["sym_visibility"] = ir.StringAttr.get("private")
    symbols.insert(body)
    main.entry_block.append_to(body.body)
    with ir.InsertionPoint(main.add_entry_block()):
        value = func.CallOp([result], _BODY, list(main.arguments)).result
        _pretend_to_use(lowering_context, value)
        func.ReturnOp([value])


def _pretend_to_use(lowering_context: Any, value: Any) -> None:
    (first,) = stablehlo.OptimizationBarrierOp([mlir.ir_constant(np.int32(0))]).results
    taken, untaken = stablehlo.CaseOp([], first, 2).regions
    with ir.InsertionPoint(taken.blocks.append()):
        stablehlo.return_([])
    with ir.InsertionPoint(untaken.blocks.append()):
        ones = [1] * value.type.rank
        element = stablehlo.slice(value, [0] * len(ones), ones, ones)
        element = stablehlo.convert(ir.RankedTensorType.get(ones, ir.F32Type.get()), element)
        keep_alive = lambda element: io_callback(lambda _: None, None, element)
        versions.lower_in_main(lowering_context, keep_alive, element)
        stablehlo.return_([])
