"""This module finds out which arguments of a jitted function are static, and which it donates.

JAX offers no list of them. A trace shows the donated ones, but leaves the static ones out without
saying where they were.
"""

from typing import Any

import jax

from monitor_client.interrupts import handlers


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


def _is_donated(info: Any) -> bool:
    return any(leaf.donated for leaf in jax.tree.leaves(info))


def _static_places(fn: Any, args: Any, kwargs: Any) -> set[int]:
    """JAX flattens all others. To rebuild one then fails, so ``fn`` itself never runs."""
    probes = [_Probe() for _ in args]
    with handlers.suppress(Exception):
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
