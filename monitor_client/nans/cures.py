"""This module knows the usual causes of a NaN or an infinity, and what cures each."""

import numpy as np

from monitor_client.nans.following import Hop

INPUT = "It did not begin in this step. Look at the data, or at the code that made that input."
CONSTANT = "The code puts that value there itself. If it is meant as a placeholder, mute this."
MASKED_WHOLE = (
    "An infinity in the code met another, or a zero, as when a row is masked whole. Mask with a "
    "large finite number, such as jnp.finfo(x.dtype).min, or use softmax's where=."
)
WHERE = (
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


def of(origin: Hop, differentiated: str | None) -> str:
    """``differentiated`` is the operation whose derivative ``origin`` is part of."""
    name = differentiated or origin.eqn.primitive.name
    has_zero = any(np.ndim(each) == 0 and each == 0 for each in origin.operands)
    is_half = origin.eqn.outvars[0].aval.dtype == np.float16  # type: ignore[attr-defined]
    if name in ("sqrt", "rsqrt", "cbrt", "pow") and (has_zero or np.isnan(origin.result)):
        return (_ROOT_OF_ZERO if differentiated else _ZERO) if has_zero else _ROOT
    if name in ("div", "rem", "integer_pow", "atan2") and has_zero:
        return _ZERO
    if is_half and np.isinf(origin.result) and _BY_NAME.get(name, _EXP) is _EXP:
        return f"{_HALF} {_BY_NAME.get(name, '')}".rstrip()
    return _BY_NAME.get(name, _OVERFLOW if np.isinf(origin.result) else _UNKNOWN)
