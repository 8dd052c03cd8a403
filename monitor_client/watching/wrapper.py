"""This module holds ``watch``. It chooses a function's loop, and tells the user what it carries."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from monitor_client import notices
from monitor_client.buffering.marking import mark
from monitor_client.tracing import arguments, calls, staging
from monitor_client.watching import locating
from monitor_client.watching.locating import FoundLoop
from monitor_client.watching.tapping import Tapper
from monitor_core import settings
from monitor_core.interrupts import suppress

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def watch(
    fn: Callable[_Arguments, _Result],
    name: str = "watch",
    *,
    every: int = 1,
    select: Callable[[tuple[Any, ...]], Any] | None = None,
    loop: int | None = None,
) -> Callable[_Arguments, _Result]:
    """Wraps a function, to record the carry of its outermost loop after every nth iteration.

    For a solver whose source you cannot edit. Without ``select``, it prints which leaf is which.
    ``fn`` is traced and its loops are buffered, as by ``buffered``.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> halve = lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
    >>> float(mc.watch(halve, select=lambda carry: {"x": carry[0]})(jnp.float32(24)))
    0.75

    Args:
        name: The series, and the bar of a loop whose length is known.
        every: Keeps the iterations, counted from 0, that are multiples of this.
        select: Maps the tuple of the carry's leaves to the pytree to record.
        loop: Which loop, if ``fn`` has several side by side. By default, the largest.
    """
    if not callable(fn):
        raise TypeError(
            f"watch() takes a function, not {type(fn).__name__}. "
            "Write watch(fn)(x), not watch(fn(x))."
        )
    if select is not None and not callable(select):
        raise TypeError(f"watch(): select is {select!r}. Pass a function, as in lambda c: c[1].")
    name, stride = arguments.name("watch", name), arguments.every("watch()", every)
    title, warn, told = getattr(fn, "__name__", "its function"), notices.Once(), set()

    def tap(carry: list[Any], step: Any, counts: Any, length: int | None) -> None:
        try:
            value = select(tuple(carry)) if select else tuple(carry)
        except Exception as error:
            error.add_note(
                f"It came from watch()'s select, which was given a tuple of {len(carry)} leaves. "
                "Leave select out to see what they are."
            )
            raise
        calls.snapshot(name, value, step, every=stride, when=counts)
        if length is not None:
            calls.progress(step, length, name=name)

    tapper = Tapper(tap, stride, title)

    @functools.wraps(fn, updated=())
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if settings.disabled():
            return fn(*args, **kwargs)
        try:
            with jax.disable_jit(False):
                code, rebuild = staging.trace(lambda: fn(*args, **kwargs))
        except staging.NEEDS_VALUES as error:
            raise TypeError(
                f"watch() could not trace {title}, which needs the value of an array, so its loop "
                "may be Python's. Wrap only the part that you could pass to jax.jit."
            ) from error
        found = list(locating.loops(code, *_names(fn, args, kwargs, code, rebuild)))
        if not found:
            warn(
                "none",
                f"watch() records nothing, since {title} has no scan, fori_loop or while_loop. If "
                "its loop is Python's, call snapshot() from a function that the loop calls.",
            )
            return rebuild(jaxpr_as_fun(code)())  # type: ignore[no-any-return]
        chosen = _choose(found, loop, title)
        story = _describe(found, chosen, title, select is None, loop is None)
        if story and story not in told:
            told.add(story)
            notices.say(story)
        tapped = jax.make_jaxpr(lambda: tapper.run(code, chosen.route)[0])()
        return rebuild(jaxpr_as_fun(mark(tapped))())  # type: ignore[no-any-return]

    return call


def _names(fn: Any, args: Any, kwargs: Any, code: Any, rebuild: Any) -> tuple[list[Any], list[Any]]:
    """What the user calls each of the jaxpr's constants, and each of its outputs."""
    given = {f"args[{n}]": value for n, value in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
    paths = {
        id(leaf): f"{name}{jax.tree_util.keystr(path)}"
        for name, value in given.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }
    tokens = [np.empty(aval.shape, np.dtype([])) for aval in code.out_avals]
    with suppress(Exception):  # a user's pytree may check its leaves
        for path, leaf in jax.tree.leaves_with_path(rebuild(tokens)):
            paths.setdefault(id(leaf), f"result{jax.tree_util.keystr(path)}")
    return [paths.get(id(x)) for x in code.consts], [paths.get(id(x)) for x in tokens]


def _choose(found: list[FoundLoop], loop: int | None, title: str) -> FoundLoop:
    if loop is None:
        return max(reversed(found), key=lambda each: each.work)
    if not isinstance(loop, int) or not 0 <= loop < len(found):
        raise ValueError(f"watch(): loop is {loop!r}, but {title} has these:\n{_listing(found)}")
    return found[loop]


def _describe(
    found: list[FoundLoop], chosen: FoundLoop, title: str, leaves: bool, others: bool
) -> str:
    parts = []
    if others and len(found) > 1:
        index = next(n for n, each in enumerate(found) if each is chosen)
        parts += [f"watch() takes loop={index}, the largest of those in {title}:", _listing(found)]
    if leaves:
        parts += [
            f"watch() records {chosen.title}. To pick from its carry, pass select=lambda c: c[i]"
        ]
        parts += chosen.carry()
    return "\n".join(parts)


def _listing(found: list[FoundLoop]) -> str:
    return "\n".join(f"  loop={n}  {each.title}" for n, each in enumerate(found))
