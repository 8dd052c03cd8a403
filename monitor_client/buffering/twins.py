"""Jits a jitted function again, with the same options and its rows as one more output."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from monitor_client import notices, runtime
from monitor_client.buffering import marking, outlets
from monitor_client.lifecycle import active
from monitor_client.tracing import equinox_internals, flax_internals, sites, staging, versions
from monitor_core import interrupts

_OF_OUTPUTS = frozenset({"out_info", "output_shardings", "output_formats"})
# So that wrapping the same function again compiles nothing.
_with_rows: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def wrap_jitted(fn: Any) -> Any:
    """What to call in place of ``fn`` outside a trace, or None if ``fn`` is not jitted."""
    if isinstance(fn, versions.JITTED):
        return _Step(fn)
    if type(fn) is functools.partial and (inner := wrap_jitted(fn.func)) is not None:
        return functools.partial(inner, *fn.args, **fn.keywords)
    if isinstance(fn, types.MethodType) and (inner := wrap_jitted(fn.__func__)) is not None:
        return types.MethodType(inner, fn.__self__)
    # These take their arguments apart, and then call a jax.jit.
    return flax_internals.with_inner_jit(fn, _Step) or equinox_internals.with_inner_jit(fn, _Step)


class _Step:
    """Stands for a ``jax.jit``, and runs the one that also returns its rows."""

    def __init__(self, fn: Any) -> None:
        self._fn = fn

    @functools.cached_property
    def _jitted(self) -> Any:
        if self._fn not in _with_rows:
            _with_rows[self._fn] = _jit_with_rows(self._fn)
        return _with_rows[self._fn]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._jitted is None or versions.is_tracing():
            return self._fn(*args, **kwargs)
        return _without_rows(*self._jitted(*args, **kwargs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._jitted is None or versions.is_tracing():
            return self._fn.trace(*args, **kwargs)
        return _Stage(self._jitted.trace(*args, **kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        self._fn.clear_cache()
        if self._jitted is not None:
            self._jitted.clear_cache()


class _Stage:
    """Stands for JAX's ``Traced``, ``Lowered`` or ``Compiled``, and hides the output of rows."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _without_rows(*self._stage(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stage"), name)
        if name in ("lower", "compile"):
            return functools.partial(_next_stage, found)
        if name == "out_tree":
            return found.children()[0]
        return found[0] if name in _OF_OUTPUTS else found


def _next_stage(advance: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Stage:
    if versions.is_export(kwargs):  # it would keep the extra output
        raise ValueError(
            "jax.export cannot take a function that records. Export it with JAX_MONITOR_DISABLED=1."
        )
    return _Stage(advance(*args, **kwargs))


def _without_rows(result: Any, layout: outlets.RowLayout | None, words: Any) -> Any:
    """The step's own result. Its rows are put aside for the writer's thread."""
    if layout is not None:
        active.defer(layout, (words,), (words,))
    return result


def _jit_with_rows(fn: Any) -> Any:
    """It returns the result of ``fn``, and the layout and words of its rows. None if it cannot."""
    name, warn = getattr(fn, "__name__", "its function"), notices.Once()
    original = weakref.ref(fn)  # or _with_rows would never let go of it

    def give_up(error: Exception) -> None:
        if interrupts.raised(error):
            raise error
        warn(
            "unfit",
            f"buffered() cannot go around the jit of {name}, so it records the same rows "
            f"unbuffered. Put it inside: jax.jit(mc.buffered(...)). The cause: {error}",
        )

    def step(*args: Any, **kwargs: Any) -> Any:
        code, rebuild = staging.trace(lambda: original()(*args, **kwargs))  # type: ignore[misc]
        if not code.effects:
            warn("idle", f"buffered() has no effect on {name}, which records nothing.")
        marked = marking.mark(code)
        # Across hosts, the output would have to be gathered on one of them at every step.
        if sites.records(code) and runtime.process_count() == 1:
            try:
                gathered, unflatten = staging.trace(lambda: outlets.gather_rows(marked))
            except Exception as error:
                give_up(error)
            else:
                outputs, layout, words = unflatten(jaxpr_as_fun(gathered)())
                return rebuild(outputs), layout, words
        return rebuild(jaxpr_as_fun(marked)()), None, None

    step.__name__ = step.__qualname__ = name
    try:
        options = versions.jit_options(fn)
        options["out_shardings"] = options["out_shardings"], None, None
        return jax.jit(step, **options)
    except Exception as error:
        give_up(error)
        return None
