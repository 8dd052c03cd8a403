"""This module gives a jitted function a twin: the same step, which also returns its rows.

The twin is a ``jax.jit`` with the same static arguments, donation and shardings, so Python does no
work for each array. Its program has no effect, and for small rows no callback either.
"""

import functools
import time
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import jaxpr_as_fun

from monitor_client import notices, runtime
from monitor_client.interrupts import handlers
from monitor_client.lifecycle import active
from monitor_client.tracing.buffering import marking, sites
from monitor_client.tracing.buffering.stepping import outlets, quiet, signatures
from monitor_client.tracing.jaxpr import staging, versions

_Function: TypeAlias = Callable[..., Any]

_JITTED = type(jax.jit(lambda: None))
# So that wrapping the same function again compiles nothing.
_twins: weakref.WeakKeyDictionary[_Function, "_Twin"] = weakref.WeakKeyDictionary()


def of(fn: Any) -> _Function | None:
    """What to call in place of ``fn`` outside a trace, or None if ``fn`` is not jitted."""
    if isinstance(fn, _JITTED):
        return _twins.get(fn) or _twins.setdefault(fn, _Twin(fn))
    if type(fn) is functools.partial and (inner := of(fn.func)):
        return functools.partial(inner, *fn.args, **fn.keywords)
    if isinstance(fn, types.MethodType) and (inner := of(fn.__func__)):
        return functools.partial(inner, fn.__self__)
    if hasattr(fn, "lower"):
        own = getattr(fn, "__dict__", {})
        found = [key for key, each in own.items() if isinstance(each, _JITTED) and "__" not in key]
        if len(found) == 1:
            return functools.partial(_through, fn, found[0], own[found[0]])
    return None


def _through(wrapper: Any, key: str, jitted: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """``nnx.jit`` and ``eqx.filter_jit`` take their arguments apart, and then call a ``jax.jit``.

    Its twin stands in for that during the call. Another thread may meet either, and both are right.
    """
    try:
        vars(wrapper)[key] = of(jitted)
        return wrapper(*args, **kwargs)
    finally:
        vars(wrapper)[key] = jitted


class _Twin:
    def __init__(self, fn: _Function) -> None:
        self._fn: Callable[[], Any] = weakref.ref(fn)  # whoever calls the twin holds it
        self._name = getattr(fn, "__name__", "its function")
        self._forms: dict[tuple[Any, ...], _Function] = {}
        """By the number of positional arguments, and the names of the others."""
        self._warn = notices.Once()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if versions.is_tracing():
            return self._fn()(*args, **kwargs)
        if (compiled := self._forms.get(form := (len(args), *kwargs))) is None:
            compiled = self._forms[form] = self._compile(args, kwargs)
        result, outlet, words = compiled(*args, **kwargs)
        if outlet is not None:
            active.defer(outlet, (words,), (words,), time.time())
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn(), name)

    def _compile(self, args: Any, kwargs: Any, by_structure: bool = False) -> _Function:
        fn = self._fn()
        traced = fn.trace(*args, **kwargs)  # the user's own errors come from here

        def step(*args: Any, **kwargs: Any) -> Any:
            return self._stage(args, kwargs)

        step.__name__ = step.__qualname__ = self._name
        try:
            options = signatures.options(fn, traced, args, kwargs)
            if shardings := signatures.shardings(fn, traced, options, args, kwargs):
                if not by_structure:
                    return self._for_each_structure(options)
                shardings["out_shardings"] = shardings["out_shardings"], None, None
            twin = jax.jit(step, **options, **shardings)
            twin.trace(*args, **kwargs)
        except Exception as error:
            if handlers.raised(error):
                raise
            self._warn(
                "unfit",
                f"buffered() cannot go around the jit of {self._name}, so it records the same rows "
                f"unbuffered. Put it inside: jax.jit(mc.buffered(...)). The cause: {error}",
            )
            return lambda *args, **kwargs: (self._fn()(*args, **kwargs), None, None)
        return twin

    def _for_each_structure(self, options: dict[str, Any]) -> _Function:
        """Shardings are known only leaf by leaf, so they hold only for like arguments."""
        twins: dict[Any, _Function] = {}

        def call(*args: Any, **kwargs: Any) -> Any:
            static = [args[at] for at in options["static_argnums"]]
            static += [kwargs[name] for name in options["static_argnames"]]
            if (twin := twins.get(key := (jax.tree.structure((args, kwargs)), *static))) is None:
                twin = twins[key] = self._compile(args, kwargs, by_structure=True)
            return twin(*args, **kwargs)

        return call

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
