"""``buffered``, which chooses the cheapest way out for a function's rows."""

import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from monitor_client import notices
from monitor_client.nans.invocation import Invocation
from monitor_client.tracing import (
    changes,
    flax_internals,
    jax_internals,
    sites,
    staging,
    via_loop_buffer,
    via_step_output,
)
from monitor_core import interrupts, settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def buffered(fn: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """``fn``, with the same results and rows, at a small fraction of the cost of recording.

    Put it around a jitted step that you call from Python. Small rows then leave the step as one
    more output, which another thread reads. It also takes ``nnx.jit`` and ``eqx.filter_jit``.
    The result has the jitted function's methods, such as ``lower``.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> @mc.buffered
    ... @jax.jit
    ... def halve(x, i):
    ...     return mc.snapshot("x", x, i) / 2
    >>> x = jnp.ones(3)
    >>> for i in range(100):
    ...     x = halve(x, i)

    Or put it around a function that holds a ``scan``, ``fori_loop`` or ``while_loop``, on either
    side of ``jax.jit``. The loop then gathers its rows on the device, and sends them in blocks.

    >>> @mc.buffered
    ... def count(n):
    ...     return jax.lax.fori_loop(0, n, lambda i, x: mc.snapshot("n", x, i) + 1, 0)
    >>> int(count(10_000))
    10000
    """
    if not callable(fn):
        raise TypeError(
            f"buffered() takes a function, not {type(fn).__name__}. "
            "Write buffered(fn)(x), not buffered(fn(x))."
        )
    step, warn = via_step_output.wrap_jitted(fn), notices.Once()

    @functools.wraps(fn, updated=())
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if settings.disabled() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        if step is not None and not jax_internals.is_tracing():
            return step(*args, **kwargs)  # type: ignore[no-any-return]
        return _traced(fn, args, kwargs, warn)  # type: ignore[no-any-return]

    changes.explained(call)
    return call if step is None else _Jitted(call, fn, step)


def with_methods_of(fn: Any, call: Callable[..., Any], ahead: Any) -> Any:
    """``call``, with the methods of ``fn`` if that is jitted. ``ahead`` traces and lowers."""
    return call if via_step_output.wrap_jitted(fn) is None else _Jitted(call, fn, ahead)


class _Jitted:
    """A buffered function with the methods of the jitted one inside it.

    They are not in its ``__dict__``, which ``jax.jit`` and ``jax.vmap`` would take for their own.
    """

    __slots__ = ("__dict__", "__weakref__", "_call", "_fn", "_step")

    def __init__(self, call: Callable[..., Any], fn: Any, step: Any) -> None:
        self._call, self._fn, self._step = call, fn, step
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fn, name)

    def _method(self, name: str) -> Any:
        return getattr(self._fn if settings.disabled() else self._step, name)

    trace = property(lambda self: self._method("trace"))
    lower = property(lambda self: self._method("lower"))
    clear_cache = property(lambda self: self._method("clear_cache"))

    def __reduce__(self) -> str:
        """By its name, as a function is."""
        return vars(self).get("__qualname__", "buffered")  # type: ignore[no-any-return]


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any, warn: notices.Once) -> Any:
    name = getattr(fn, "__name__", "its function")
    if isinstance(staged := _stage(fn, args, kwargs), str):
        result = fn(*args, **kwargs)
        warn("untraceable", f"buffered() could not trace {name}, which {staged}")
        return result
    jaxpr, rebuild = staged
    marked = via_loop_buffer.mark(jaxpr)
    if marked is not jaxpr or sites.has_marked_loop(jaxpr):
        return rebuild(jaxpr_as_fun(marked)())
    if not jaxpr.effects:
        warn("idle", f"buffered() has no effect on {name}, which records nothing.")
    elif not staging.is_staged():
        warn(
            "unjitted",
            f"buffered() has no effect on {name}, which is not jitted and holds no loop that "
            "records. For a step, write mc.buffered(jax.jit(step)). For a scan, fori_loop or "
            "while_loop, wrap the function that holds it.",
        )
    return rebuild(jaxpr_as_fun(jaxpr)())


def _stage(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Callable[..., Any]] | str:
    """As ``staging.trace``, or else what stands in its way."""
    try:
        return staging.trace(lambda: fn(*args, **kwargs))
    except staging.NEEDS_VALUES:
        return (
            "needs the value of an array, so it ran unbuffered. Wrap only the part that you could "
            "pass to jax.jit."
        )
    except Exception as error:
        if interrupts.raised(error) or not flax_internals.is_from_another_trace(error):
            raise
    call = Invocation(fn, (), args, kwargs)
    if not call.shares_variables:
        with interrupts.suppress(Exception):  # one of the user's own is raised by the plain call
            staged = call.stage(lambda _: False)
            return staged.code, staged.finish
    return (
        "changes an NNX object that is not an argument of its own, so it ran unbuffered. Put "
        "buffered outside: mc.buffered(nnx.jit(step))."
    )
