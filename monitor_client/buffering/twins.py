"""This module gives a jitted function a twin: the same step, which also returns its rows.

The twin is a ``jax.jit`` with the same static arguments, donation and shardings, so Python does no
work for each array. Its program has no effect, and for small rows no callback either.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import jaxpr_as_fun

from monitor_client import notices, runtime
from monitor_client.buffering import marking, outlets, signatures, stages
from monitor_client.tracing import quiet, sites, staging, versions
from monitor_core import interrupts

_Function: TypeAlias = Callable[..., Any]

_JITTED = type(jax.jit(lambda: None))
# So that wrapping the same function again compiles nothing.
_twins: weakref.WeakKeyDictionary[_Function, "_Twin"] = weakref.WeakKeyDictionary()


def of(fn: Any, method: str | None = None) -> _Function | None:
    """What to call in place of ``fn`` or its ``method`` outside a trace, if ``fn`` is jitted."""
    if isinstance(fn, _JITTED):
        twin = _twins.get(fn) or _twins.setdefault(fn, _Twin(fn))
        return getattr(twin, method) if method else twin
    if type(fn) is functools.partial and (inner := of(fn.func)):
        return functools.partial(inner, *fn.args, **fn.keywords)
    if isinstance(fn, types.MethodType) and (inner := of(fn.__func__, method)):
        return inner if method else functools.partial(inner, fn.__self__)
    if hasattr(fn, "lower"):
        own = getattr(fn, "__dict__", {})
        found = [key for key, each in own.items() if isinstance(each, _JITTED) and "__" not in key]
        if len(found) == 1:
            call = getattr(fn, method) if method else fn
            return functools.partial(_through, call, own, found[0], own[found[0]])
    return None


def _through(
    call: _Function, own: dict[str, Any], key: str, jitted: _Function, /, *args: Any, **kwargs: Any
) -> Any:
    """``nnx.jit`` and ``eqx.filter_jit`` take their arguments apart, and then call a ``jax.jit``.

    Its twin stands in for that during the call. Another thread may meet either, and both are right.
    """
    try:
        own[key] = of(jitted)
        return call(*args, **kwargs)
    finally:
        own[key] = jitted


class _Form:
    """A twin, and which calls it holds for: those whose ``key`` is that of its first."""

    def __init__(self, twin: Any, key: signatures.Key | None, args: Any, kwargs: Any) -> None:
        self.twin, self.key = twin, key
        self.first = key and key(args, kwargs)
        self.others: dict[Any, _Form] = {}


class _Twin:
    def __init__(self, fn: _Function) -> None:
        self._fn: Callable[[], Any] = weakref.ref(fn)  # whoever calls the twin holds it
        self._name = getattr(fn, "__name__", "its function")
        self._forms: dict[tuple[Any, ...], _Form] = {}
        """By the number of positional arguments, and the names of the others."""
        self._warn = notices.Once()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if versions.is_tracing() or (twin := self._twin_for(args, kwargs)) is None:
            return self._fn()(*args, **kwargs)
        return stages.result_of(*twin(*args, **kwargs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        if versions.is_tracing() or (twin := self._twin_for(args, kwargs)) is None:
            return self._fn().trace(*args, **kwargs)
        return stages.Stage(twin.trace(*args, **kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        self._forms.clear()
        self._fn().clear_cache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn(), name)

    def _twin_for(self, args: Any, kwargs: Any) -> Any:
        """None if there can be none."""
        if (form := self._forms.get(names := (len(args), *kwargs))) is None:
            form = self._forms[names] = self._compile(args, kwargs)
        while form.key and (key := form.key(args, kwargs)) != form.first:
            if key not in form.others:
                other = form.others[key] = self._compile(args, kwargs)
                if other.twin and not other.key:  # it holds for all
                    self._forms[names] = other
            form = form.others[key]
        return form.twin

    def _compile(self, args: Any, kwargs: Any) -> _Form:
        fn = self._fn()
        traced = fn.trace(*args, **kwargs)  # the user's own errors come from here

        def step(*args: Any, **kwargs: Any) -> Any:
            return self._stage(args, kwargs)

        step.__name__ = step.__qualname__ = self._name
        try:
            options = signatures.options(fn, traced, args, kwargs)
            if shardings := signatures.shardings(fn, traced, options, args, kwargs):
                shardings["out_shardings"] = shardings["out_shardings"], None, None
            twin = jax.jit(step, **options, **shardings)
            twin.trace(*args, **kwargs)
        except Exception as error:
            if interrupts.raised(error):
                raise
            self._warn(
                "unfit",
                f"buffered() cannot go around the jit of {self._name}, so it records the same rows "
                f"unbuffered. Put it inside: jax.jit(mc.buffered(...)). The cause: {error}",
            )
            return _Form(None, None, args, kwargs)
        return _Form(twin, signatures.key(options, bool(shardings), args, kwargs), args, kwargs)

    def _stage(self, args: Any, kwargs: Any) -> Any:
        code, rebuild = staging.trace(lambda: self._fn()(*args, **kwargs))
        if not code.effects:
            self._warn("idle", f"buffered() has no effect on {self._name}, which records nothing.")
        marked = marking.mark(code)
        # Across hosts, the output would have to be gathered on one of them at every step.
        if sites.records(code) and runtime.process_count() == 1:
            outputs, outlet, words = quiet.run(lambda: outlets.run(marked))
        else:
            outputs, outlet, words = quiet.run(jaxpr_as_fun(marked)), None, None
        return rebuild(outputs), outlet, words
