"""This module finds out the options that a function was jitted with, since JAX does not list them.

A trace shows which arguments are donated, but leaves the static ones out without saying where they
were. The shardings show when the function is called inside another.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
from jax.extend.core import primitives

from monitor_client.tracing import staging, versions
from monitor_core import interrupts

Key: TypeAlias = Callable[[Any, Any], Hashable]


def options(fn: Any, traced: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """What ``jax.jit`` needs to treat the arguments of this call as ``fn`` did in ``traced``."""
    positional, named = traced.args_info
    places = list(range(len(args)))
    if len(positional) < len(args):
        places = sorted(set(places) - _static_places(fn, args, kwargs)) if positional else []
    infos = dict(zip(places, positional, strict=True))
    return {
        "static_argnums": [at for at in range(len(args)) if at not in infos],
        "static_argnames": [name for name in kwargs if name not in named],
        "donate_argnums": [at for at, info in infos.items() if _is_donated(info)],
        "donate_argnames": [name for name, info in named.items() if _is_donated(info)],
    }


def shardings(fn: Any, traced: Any, options: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The same for the shardings. It is empty if ``fn`` was given none."""
    found: dict[str, Any] = {}

    def look(*args: Any, **kwargs: Any) -> None:
        code, rebuild = staging.trace(lambda: fn(*args, **kwargs))
        for eqn in (eqn for eqn in code.eqns if eqn.primitive is primitives.jit_p):
            if versions.needs_top_level(eqn):
                raise ValueError("it sets layouts, or keeps arrays in the host's memory.")
            given, wanted = versions.jit_shardings(eqn)
            if any(given):
                found["in_shardings"] = jax.tree.unflatten(
                    jax.tree.structure(traced.args_info[0]), given
                )
            if any(given + wanted):
                by_output = dict(zip(map(id, eqn.outvars), wanted, strict=True))
                outputs = versions.opened(code).outvars
                found["out_shardings"] = rebuild([by_output.get(id(each)) for each in outputs])

    static = {key: value for key, value in options.items() if key.startswith("static")}
    jax.jit(look, **static).trace(*args, **kwargs)
    return found


def key(options: dict[str, Any], sharded: bool, args: Any, kwargs: Any) -> Key | None:
    """What another call must share with this one, for what was found out to hold. None if nothing.

    Shardings are known only leaf by leaf. So is donation, which an argument such as None hides.
    """
    places, names = options["static_argnums"], options["static_argnames"]
    if sharded:
        return lambda args, kwargs: (
            jax.tree.structure((args, kwargs)),
            *(args[at] for at in places),
            *(kwargs[name] for name in names),
        )
    given = (*enumerate(args), *kwargs.items())
    empty = [at for at, each in given if at not in (*places, *names) and not jax.tree.leaves(each)]

    def still_empty(args: Any, kwargs: Any) -> Hashable:
        return tuple(
            not jax.tree.leaves(args[at] if type(at) is int else kwargs[at]) for at in empty
        )

    return still_empty if empty else None


def _is_donated(info: Any) -> bool:
    return any(leaf.donated for leaf in jax.tree.leaves(info))


def _static_places(fn: Any, args: Any, kwargs: Any) -> set[int]:
    """JAX flattens all others. To rebuild one then fails, so ``fn`` itself never runs."""
    probes = [_Probe() for _ in args]
    with interrupts.suppress(Exception):
        fn.trace(*probes, **kwargs)
    return {at for at, probe in enumerate(probes) if not probe.flattened}


@jax.tree_util.register_pytree_node_class
class _Probe:
    flattened = False

    def tree_flatten(self) -> tuple[tuple[()], None]:
        self.flattened = True
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> None:
        raise NotImplementedError
