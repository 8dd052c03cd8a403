"""Says which argument has made JAX compile a wrapped step again.

A wrapper keeps nothing for this. When JAX compiles, the call is still on the stack, and its
arguments are read from there.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import jax
import numpy as np

from monitor_client import compilations
from monitor_client.tracing import flax_internals, jax_internals, jit_options
from monitor_client.tracing.packing import path_of

_SHOWN = 3
_REMEMBERED = 64

_wrappers: set[CodeType] = set()
_latest: dict[str, tuple[int, dict[str, tuple[str, object]]]] = {}
"""By function: its identity, and for each path a text and what to compare, when it was compiled."""


def explained(call: Callable[..., Any]) -> None:
    """``call`` takes ``*args`` and ``**kwargs``, and passes them on to its ``fn``."""
    _wrappers.add(call.__code__)
    compilations.explain = _explain


def _explain(function: str) -> str | None:
    found = next((x.f_locals for x in jax_internals.stack() if x.f_code in _wrappers), None)
    if found is None or jax_internals.is_tracing():
        return None
    if len(_latest) > _REMEMBERED:
        _latest.clear()
    fn, now = found["fn"], _signature(found["fn"], found["args"], found["kwargs"])
    owner, before = _latest.get(function, (None, {}))
    _latest[function] = id(fn), now
    return _difference(before, now) if owner == id(fn) else ""


def _signature(fn: Any, args: Any, kwargs: Any) -> dict[str, tuple[str, object]]:
    names = jit_options.parameter_names(fn)
    keys = [names[at] if at < len(names) else str(at) for at in range(len(args))]
    static = {*keys, *kwargs}  # for all that we know
    if isinstance(fn, jax_internals.JITTED):
        places, keywords = jit_options.static_and_traced(fn, args, kwargs)[0]
        static = {*(keys[at] for at in places), *keywords}
    found = {}
    for name, argument in [*zip(keys, args, strict=True), *kwargs.items()]:
        plain = flax_internals.split(argument) if flax_internals.objects(argument) else argument
        keyed, tree = jax.tree.flatten_with_path(plain)
        for path, leaf in keyed:
            found["/".join(filter(None, [name, path_of(path)]))] = _form(leaf, name in static)
        found[f"the tree of {name}"] = "", tree
    return found


def _form(leaf: Any, may_be_static: bool) -> tuple[str, object]:
    """Only numbers are shown, since a text may be a secret."""
    if isinstance(leaf, jax.Array | np.ndarray):
        weak = "weakly typed " * getattr(leaf, "weak_type", False)
        text = f"{weak}{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
        return text, (text, getattr(leaf, "sharding", None))
    if isinstance(leaf, int | float | np.number):
        text = str(leaf) if may_be_static else f"a {type(leaf).__name__}"
        return text, text
    return "", hash(leaf) if leaf.__hash__ else id(leaf)


def _difference(before: dict[str, tuple[str, object]], now: dict[str, tuple[str, object]]) -> str:
    found = []
    for path, (text, form) in now.items():
        old_text, old_form = before.get(path, (text, form))
        if old_form == form:
            continue
        if old_text != text and old_text and text:
            found.append(f"{path} went from {old_text} to {text}")
        else:
            found.append(f"{'the sharding of ' * bool(text)}{path} changed")
    more = f", and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else ""
    return ", ".join(found[:_SHOWN]) + more
