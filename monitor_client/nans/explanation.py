"""Puts the trail of a bad value into words: what happened, on which line, and what cures it."""

import linecache
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from monitor_client.nans.replay import ELEMENTWISE, Hop, Level, Trail, as_numpy
from monitor_client.tracing import jax_internals, sources
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.jax_internals import Code
from monitor_client.tracing.walker import unmarked
from monitor_core import masking
from monitor_core.analysis.axes import subscript
from monitor_core.protocol.limits import GIB, ROW_BYTES
from monitor_core.protocol.records import Cause

_CODE_CHARS = 300
_NAMED = 8
_PLAIN_NAMES = {
    "convert_element_type": "a cast",
    "custom_linear_solve": "a linear solve",
    "dot_general": "a matrix product",
    "reduce_sum": "a sum",
    "reduce_prod": "a product",
    "add_any": "add",
    "integer_pow": "pow",
}
_LOAD = "Load the kept inputs with open_run, and call the step on them."


def explain(cause: Cause, trail: Trail, inputs: Sequence[str | None], output: str) -> Cause:
    """Fills in ``cause``. ``inputs`` names those of the jaxpr's inputs that are arguments."""
    hop = trail.hops[-1] if trail.hops else None
    when, reached = cause.when, f"It reached the step's {output}."
    if trail.began_in == "unknown" and hop:
        text = (
            f"The step's {output} is not finite {when}. It depends on "
            f"{hop.eqn.primitive.name}, which the replay does not run."
        )
        advice = "Wrap the code on either side of that, or inside it, in a trace_nans of its own."
    elif trail.input and (path := inputs[trail.input.array]):
        value = as_numpy(trail.value)
        name = path + subscript(trail.input.element, value.shape)
        shown = _number(value.flat[trail.input.element])
        text = f"The input {name} was already {shown} {when}. {reached}"
        text, advice = text + " This line is the first to use it." * bool(hop), _INPUT
        cause = cause.model_copy(update={"leaf": path, "element": trail.input.element})
    elif hop is None or trail.began_in != "operation":
        hop, text, advice = _of_constant(trail, when, reached)
    else:
        text, advice = _of_operation(trail, when)
        text = f"{text} {reached}"
    return _with_text(cause, text, advice, hop)


def pending(cause: Cause) -> Cause:
    text = f"An output of the step is not finite {cause.when}. Its replay has not ended."
    return _with_text(cause, text, _LOAD, None).model_copy(update={"pending": True})


def stayed_finite(cause: Cause, output: str) -> Cause:
    text = (
        f"The step's {output} is not finite {cause.when}, but a replay on the CPU, one "
        "operation at a time, stayed finite."
    )
    advice = f"Compiled code rounds differently, and other devices add their part. {_LOAD}"
    return _with_text(cause, text, advice, None)


def untraceable(cause: Cause) -> Cause:
    text = (
        f"An output of the step is not finite {cause.when}. The step cannot be traced and so not "
        "replayed, as when it needs the value of an array for an if or for float()."
    )
    return _with_text(
        cause, text, f"Wrap only the part that you could pass to jax.jit. {_LOAD}", None
    )


def too_large(cause: Cause, outputs: Sequence[str], nbytes: int) -> Cause:
    named, more = outputs[:_NAMED] or ["an output"], len(outputs) - _NAMED
    listed = ", ".join(named) + f" and {more:,} more" * (more > 0)
    text = (
        f"The step turned these NaN or infinite {cause.when}: {listed}. There is no line, since a "
        f"replay needs the step's inputs. They take {nbytes / GIB:,.1f} GiB, and only "
        f"{ROW_BYTES // GIB} GiB can be kept."
    )
    advice = (
        "Look at the code that computes those leaves. For a line, wrap a smaller part of it in "
        "trace_nans, such as the loss of the model's output, or try a smaller model."
    )
    return _with_text(cause, text, advice, None)


def cut_short(cause: Cause, output: str, error: Exception) -> Cause:
    why = masking.text(str(error).partition("\n")[0][:_CODE_CHARS]).rstrip(".")
    text = f"The step's {output} is not finite {cause.when}, and its replay failed: {why}."
    return _with_text(cause, text, _LOAD, None)


def _of_operation(trail: Trail, when: str) -> tuple[str, str]:
    origin, of_a_derivative = trail.hops[-1], _is_of_a_derivative(trail)
    differentiated = _differentiated(trail) if of_a_derivative else None
    what = _plain_name(differentiated or origin.eqn.primitive.name)
    what = f"the derivative of {what}" if differentiated else what
    advice = _advice(origin, differentiated)
    leak = ""
    if any(map(_leaks_through_where, trail.hops)):
        advice, leak = f"{_WHERE} {advice}", " A where hid it, but not from the backward pass."
    direction = "backward" if of_a_derivative else "forward"
    text = f"In the {direction} pass {when}, {what} gave {_number(origin.result)}"
    return text + _operands_and_place(origin) + leak, advice


def _of_constant(trail: Trail, when: str, reached: str) -> tuple[Hop | None, str, str]:
    """An infinity in the code is meant. The fault lies where it became NaN."""
    hops = trail.hops[::-1]
    turning = next((at for at, hop in enumerate(hops) if np.isnan(hop.result)), 0)
    if turning:
        hop = hops[turning]
        direction = "backward" if jax_internals.is_backward(hop.eqns) else "forward"
        text = f"In the {direction} pass {when}, {_plain_name(hop.eqn.primitive.name)} gave NaN"
        return hop, f"{text}{_operands_and_place(hop)} {reached}", _MASKED_WHOLE
    value = _number(hops[0].result) if hops else "not finite"
    text = f"A constant that is {value}, or a value that the step closes over, was used {when}."
    return hops[0] if hops else None, f"{text} {reached}", _CONSTANT


def _operands_and_place(hop: Hop) -> str:
    """Ends a sentence with the operands, the element and the iteration."""
    name, index = hop.eqn.primitive.name, subscript(hop.element, hop.shape)
    loops = [level.iteration for level in hop.levels if level.iteration is not None]
    place = f" at element {index}" if index else ""
    place += f", in iteration {loops[-1]:,} of a loop" if loops else ""
    arrays = [as_numpy(each) for each in hop.operands if can_fail(each)]
    if name == "convert_element_type":
        return f": {_number(hop.operands[0])} as {hop.dtype}{place}."
    if name in ELEMENTWISE:
        values = [*hop.operands, *jax_internals.static_operands(hop.eqn)]
        return f": {_plain_name(name)}({', '.join(map(_number, values))}){place}."
    if name == "cholesky" and arrays:
        matrix = arrays[0][np.unravel_index(hop.element, hop.shape)[:-2]].astype(complex)
        return f"{place}: the matrix's least eigenvalue is {np.linalg.eigvalsh(matrix)[0]:.3g}."
    sizes = " and ".join(_number(np.abs(each).max(initial=0)) for each in arrays)
    return f"{place}{f': its operands reach {sizes}' * bool(sizes)}."


def _with_text(cause: Cause, text: str, advice: str, hop: Hop | None) -> Cause:
    fields: dict[str, Any] = {"text": text, "advice": advice}
    if hop and (site := sources.site_of(hop.eqns)):
        code = masking.text(linecache.getline(site.file, site.line).strip())[:_CODE_CHARS]
        fields |= {"file": site.file, "line": site.line, "code": code}
    return Cause(**(dict(cause) | fields))


def _plain_name(name: str) -> str:
    return _PLAIN_NAMES.get(name, name)


def _number(value: Any) -> str:
    return f"{np.asarray(value).item() + 0:.4g}".replace("nan", "NaN")


# The usual causes, and what cures each


_INPUT = "It did not begin in this step. Look at the data, or at the code that made that input."
_CONSTANT = "The code puts that value there itself. If it is meant as a placeholder, mute this."
_MASKED_WHOLE = (
    "An infinity in the code met another, or a zero, as when a row is masked whole. Mask with a "
    "large finite number, such as jnp.finfo(x.dtype).min, or use softmax's where=."
)
_WHERE = (
    "jnp.where computes both branches, and the untaken one still spoils the gradient. Give that "
    "branch a safe input too: jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)."
)
_ROOT_OF_ZERO = (
    "sqrt, and so a norm, has no derivative at 0. Add a small epsilon under the root, as in "
    "jnp.sqrt(x + 1e-12), or use optax.safe_norm."
)
_ROOT = "A root or a fractional power needs a number of 0 or more. Clip it: jnp.maximum(x, 1e-12)."
_LOG = (
    "log needs a number above 0. Add a small epsilon, or work in logarithms: "
    "jax.nn.log_softmax, jax.nn.log_sigmoid, jax.scipy.special.xlogy."
)
_ZERO = "It divides by 0. Add a small epsilon to the divisor, or leave such elements out."
_EXP = (
    "exp overflowed. Subtract the maximum first, or use jax.nn.logsumexp, jax.nn.softmax or "
    "jax.nn.softplus, which do."
)
_HALF = (
    "It overflowed in half precision: float16 ends at 65,504. Compute this part in float32 or "
    "bfloat16, or lower the loss scale."
)
_CHOLESKY = (
    "Cholesky failed, as the matrix is not positive definite. Add jitter to its diagonal, as in "
    "K + 1e-6 * jnp.eye(n), or compute in float64."
)
_SINGULAR = "The matrix is singular. Add jitter to its diagonal, or use jnp.linalg.lstsq."
_EDGE = "Its operand is at or past the edge of its domain. Clip it to just inside."
_OVERFLOW = (
    "It overflowed, so the values were huge already. Lower the learning rate or the step size, or "
    "clip the gradients."
)
_UNKNOWN = "Call the step on the kept inputs, and look at the operands of that line."

_BY_NAME = {
    **dict.fromkeys(("log", "log1p"), _LOG),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), _EXP),
    **dict.fromkeys(("acos", "asin", "acosh", "atanh", "erf_inv", "lgamma", "digamma"), _EDGE),
    **dict.fromkeys(("triangular_solve", "custom_linear_solve"), _SINGULAR),
    "cholesky": _CHOLESKY,
}


def _advice(origin: Hop, differentiated: str | None) -> str:
    """``differentiated`` is the operation whose derivative ``origin`` is part of."""
    name = differentiated or origin.eqn.primitive.name
    has_zero = any(np.ndim(each) == 0 and each == 0 for each in origin.operands)
    is_half = origin.dtype == np.float16
    if name in ("sqrt", "rsqrt", "cbrt", "pow") and (has_zero or np.isnan(origin.result)):
        return (_ROOT_OF_ZERO if differentiated else _ZERO) if has_zero else _ROOT
    if name in ("div", "rem", "integer_pow", "atan2") and has_zero:
        return _ZERO
    if is_half and np.isinf(origin.result) and _BY_NAME.get(name, _EXP) is _EXP:
        return f"{_HALF} {_BY_NAME.get(name, '')}".rstrip()
    return _BY_NAME.get(name, _OVERFLOW if np.isinf(origin.result) else _UNKNOWN)


# Telling an operation that the user wrote from one that differentiation added
#
# JAX gives both the same source line. And it computes part of a derivative in the forward pass,
# such as 0.5 / sqrt(x), where the result stays harmless until the backward pass uses it.


_STEEP = (
    *("sqrt", "rsqrt", "cbrt", "log", "log1p", "pow", "acos", "asin", "acosh", "atanh", "atan2"),
    *("div", "integer_pow"),
)
"""Those whose derivative can be infinite. Of several in one call, the first is the likeliest."""
_IN_RULES = {"div", "pow", "rsqrt", "integer_pow", "log", "mul"}
_KEEPING_ZEROS = {"mul", "div", "neg", "convert_element_type", "broadcast_in_dim", "reshape"}
_FURTHEST_WHERE = 8


def _is_of_a_derivative(trail: Trail) -> bool:
    """Whether differentiation added the operation in which the trail began."""
    *later, origin = trail.hops
    if jax_internals.is_backward(origin.eqns):
        return True
    if (
        not jax_internals.is_differentiated(origin.eqns)
        or origin.eqn.primitive.name not in _IN_RULES
    ):
        return False
    site, eqns = sources.site_of(origin.eqns), jax_internals.opened(origin.levels[-1].code).eqns
    before = eqns[: [eqn is origin.eqn for eqn in eqns].index(True)]
    steep = (eqn for eqn in before if eqn.primitive.name in _STEEP)
    if not any(sources.site_of([*origin.eqns[:-1], eqn]) == site for eqn in steep):
        return False
    # What the user wrote is used by their next operation, and a derivative by the backward pass.
    for hop in reversed(later):
        if jax_internals.is_backward(hop.eqns):
            return True
        if sources.site_of(hop.eqns) != site:
            break
    return origin.eqn.primitive.name == "div" and origin.operands[0] == 0.5


def _differentiated(trail: Trail) -> str | None:
    """The operation whose derivative the trail began in."""
    origin = trail.hops[-1]
    site = sources.site_of(origin.eqns)
    names = {
        eqns[-1].primitive.name
        for eqns in _all_equations(trail.code, [])
        if eqns[-1].primitive.name in _STEEP
        and eqns[-1] is not origin.eqn
        and not jax_internals.is_backward(eqns)
        and sources.site_of(eqns) == site
    }
    return next((name for name in _STEEP if name in names), None)


def _leaks_through_where(hop: Hop) -> bool:
    """Whether the zero gradient of an untaken branch met a NaN or an infinity here."""
    if hop.eqn.primitive.name not in ("mul", "div") or not jax_internals.is_backward(hop.eqns):
        return False
    zeros = (atom for atom, value in zip(hop.eqn.invars, hop.operands, strict=True) if value == 0)
    return any(_comes_from_where(hop.levels, atom, _FURTHEST_WHERE) for atom in zeros)


def _comes_from_where(levels: Sequence[Level], atom: Any, reach: int) -> bool:
    if isinstance(atom, Literal) or not reach:
        return False
    jaxpr, around = jax_internals.opened(levels[-1].code), [level.eqn for level in levels[:-1]]
    if atom in jaxpr.invars:
        if not around or around[-1].primitive not in jax_internals.CALLS:
            return False
        return _comes_from_where(levels[:-1], around[-1].invars[jaxpr.invars.index(atom)], reach)
    for eqn in (eqn for eqn in jaxpr.eqns if atom in eqn.outvars):
        if not jax_internals.is_backward([*around, eqn]):
            return False
        if jax_internals.is_where(eqn):
            return True
        if eqn.primitive.name in _KEEPING_ZEROS:
            return any(_comes_from_where(levels, each, reach - 1) for each in eqn.invars)
    return False


def _all_equations(code: Code, around: list[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    for eqn in jax_internals.opened(code).eqns:
        yield [*around, eqn]
        for inner in jax_internals.inner_jaxprs(unmarked(eqn)[1]):
            yield from _all_equations(inner, [*around, eqn])
