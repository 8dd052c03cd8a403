"""This module puts the trail of a bad value into words."""

import linecache
from collections.abc import Sequence
from typing import Any

import numpy as np

from monitor_client.nans import cures, derivatives
from monitor_client.nans.following import Hop, Trail
from monitor_client.nans.operands import ELEMENTWISE, on_host
from monitor_client.tracing import sources
from monitor_client.tracing.finiteness import can_fail
from monitor_core import masking
from monitor_core.analysis.axes import subscript
from monitor_core.protocol.records import Cause

_CODE_CHARS = 300
_SPOKEN = {
    "convert_element_type": "a cast",
    "custom_linear_solve": "a linear solve",
    "dot_general": "a matrix product",
    "reduce_sum": "a sum",
    "reduce_prod": "a product",
    "add_any": "add",
    "integer_pow": "pow",
}
_LOAD = "Load the kept inputs with open_run, and call the step on them."


def explain(blank: Cause, trail: Trail, inputs: Sequence[str | None], output: str) -> Cause:
    """``inputs`` has the name of each of the jaxpr's, if it is an argument of the step."""
    hop = trail.hops[-1] if trail.hops else None
    when, reached = blank.when, f"It reached the step's {output}."
    if trail.began_in == "unknown" and hop:
        text = (
            f"The step's {output} is not finite {when}. It depends on "
            f"{hop.eqn.primitive.name}, which the replay does not run."
        )
        advice = "Wrap the code on either side of that, or inside it, in a trace_nans of its own."
    elif trail.input and (path := inputs[trail.input.array]):
        value = on_host(trail.value)
        name = path + subscript(trail.input.element, value.shape)
        shown = _number(value.flat[trail.input.element])
        text = f"The input {name} was already {shown} {when}. {reached}"
        text, advice = text + " This line is the first to use it." * bool(hop), cures.INPUT
        blank = blank.model_copy(update={"leaf": path, "element": trail.input.element})
    elif hop is None or trail.began_in != "operation":
        hop, text, advice = _of_constant(trail, when, reached)
    else:
        text, advice = _of_operation(trail, when)
        text = f"{text} {reached}"
    return _told(blank, text, advice, hop)


def pending(blank: Cause) -> Cause:
    text = f"An output of the step is not finite {blank.when}. Its replay has not ended."
    return _told(blank, text, _LOAD, None).model_copy(update={"pending": True})


def stayed_finite(blank: Cause, output: str) -> Cause:
    text = (
        f"The step's {output} is not finite {blank.when}, but a replay on the CPU, one "
        "operation at a time, stayed finite."
    )
    advice = f"Compiled code rounds differently, and other devices add their part. {_LOAD}"
    return _told(blank, text, advice, None)


def untraceable(blank: Cause) -> Cause:
    text = (
        f"An output of the step is not finite {blank.when}. The step cannot be traced and so not "
        "replayed, as when it needs the value of an array for an if or for float()."
    )
    return _told(blank, text, f"Wrap only the part that you could pass to jax.jit. {_LOAD}", None)


def cut_short(blank: Cause, output: str, error: Exception) -> Cause:
    why = masking.text(str(error).partition("\n")[0][:_CODE_CHARS]).rstrip(".")
    text = f"The step's {output} is not finite {blank.when}, and its replay failed: {why}."
    return _told(blank, text, _LOAD, None)


def _of_operation(trail: Trail, when: str) -> tuple[str, str]:
    origin, of_a_derivative = trail.hops[-1], derivatives.is_of_a_derivative(trail)
    differentiated = derivatives.differentiated(trail) if of_a_derivative else None
    what = _spoken(differentiated or origin.eqn.primitive.name)
    what = f"the derivative of {what}" if differentiated else what
    advice = cures.of(origin, differentiated)
    leak = ""
    if any(map(derivatives.leaks_through_where, trail.hops)):
        advice, leak = f"{cures.WHERE} {advice}", " A where hid it, but not from the backward pass."
    direction = "backward" if of_a_derivative else "forward"
    text = f"In the {direction} pass {when}, {what} gave {_number(origin.result)}{_how(origin)}"
    return text + leak, advice


def _of_constant(trail: Trail, when: str, reached: str) -> tuple[Hop | None, str, str]:
    """An infinity in the code is meant. The fault lies where it became NaN."""
    hops = trail.hops[::-1]
    turning = next((at for at, hop in enumerate(hops) if np.isnan(hop.result)), 0)
    if turning:
        hop = hops[turning]
        direction = "backward" if sources.is_backward(hop.eqns) else "forward"
        text = f"In the {direction} pass {when}, {_spoken(hop.eqn.primitive.name)} gave NaN"
        return hop, f"{text}{_how(hop)} {reached}", cures.MASKED_WHOLE
    value = _number(hops[0].result) if hops else "not finite"
    text = f"A constant that is {value}, or a value that the step closes over, was used {when}."
    return hops[0] if hops else None, f"{text} {reached}", cures.CONSTANT


def _how(hop: Hop) -> str:
    """Ends a sentence with the operands, the element and the iteration."""
    name, index = hop.eqn.primitive.name, subscript(hop.element, hop.shape)
    loops = [level.iteration for level in hop.levels if level.iteration is not None]
    place = f" at element {index}" if index else ""
    place += f", in iteration {loops[-1]:,} of a loop" if loops else ""
    arrays = [on_host(each) for each in hop.operands if can_fail(each)]
    if name == "convert_element_type":
        return f": {_number(hop.operands[0])} as {hop.eqn.params['new_dtype']}{place}."
    if name in ELEMENTWISE:
        values = [*hop.operands, *([hop.eqn.params["y"]] if name == "integer_pow" else [])]
        return f": {_spoken(name)}({', '.join(map(_number, values))}){place}."
    if name == "cholesky" and arrays:
        matrix = arrays[0][np.unravel_index(hop.element, hop.shape)[:-2]].astype(complex)
        return f"{place}: the matrix's least eigenvalue is {np.linalg.eigvalsh(matrix)[0]:.3g}."
    sizes = " and ".join(_number(np.abs(each).max(initial=0)) for each in arrays)
    return f"{place}{f': its operands reach {sizes}' * bool(sizes)}."


def _told(blank: Cause, text: str, advice: str, hop: Hop | None) -> Cause:
    fields: dict[str, Any] = {"text": text, "advice": advice}
    if hop and (site := sources.site_of(hop.eqns)):
        code = masking.text(linecache.getline(site.file, site.line).strip())[:_CODE_CHARS]
        fields |= {"file": site.file, "line": site.line, "code": code}
    return Cause(**(dict(blank) | fields))


def _spoken(name: str) -> str:
    return _SPOKEN.get(name, name)


def _number(value: Any) -> str:
    return f"{np.asarray(value).item() + 0:.4g}".replace("nan", "NaN")
