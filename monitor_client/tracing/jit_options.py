"""Reads the options of a ``jax.jit`` from JAX's trace of a call, since JAX does not list them."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import primitives

from monitor_client.tracing import jax_internals, staging
from monitor_core import interrupts


@jax.tree_util.register_pytree_node_class
class _Probe:
    """Notes whether JAX flattens it. It cannot be rebuilt, so the function never runs on it."""

    flattened = False

    def tree_flatten(self) -> tuple[tuple[()], None]:
        self.flattened = True
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> None:
        raise NotImplementedError


class Arguments(NamedTuple):
    """The places and the names of some of a call's arguments."""

    places: tuple[int, ...]
    names: tuple[str, ...]

    def of(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return *(args[at] for at in self.places), *(kwargs[name] for name in self.names)


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def static_and_traced(fn: Any, args: Any, kwargs: Any) -> tuple[Arguments, Arguments]:
    """For all calls with this many arguments and these keywords. JAX flattens the traced ones."""
    places, names = [_Probe() for _ in args], {name: _Probe() for name in kwargs}
    with interrupts.suppress(Exception):
        fn.trace(*places, **names)
    static, traced = (
        Arguments(
            tuple(at for at, probe in enumerate(places) if probe.flattened is flattened),
            tuple(name for name, probe in names.items() if probe.flattened is flattened),
        )
        for flattened in (False, True)
    )
    return static, traced


def read(fn: Any, static: Arguments, args: Any, kwargs: Any) -> dict[str, Any]:
    """As ``jax.jit`` takes them. Donation and shardings show only on the leaves that this call has.

    Raises ValueError for options that would mean something else inside another ``jit``.
    """
    positional, named = fn.trace(*args, **kwargs).args_info
    places = [at for at in range(len(args)) if at not in static.places]
    options: dict[str, Any] = {"static_argnums": static.places, "static_argnames": static.names}

    def look(*args: Any, **kwargs: Any) -> None:
        code, rebuild = staging.trace(lambda: fn(*args, **kwargs))
        for eqn in (eqn for eqn in code.eqns if eqn.primitive is primitives.jit_p):
            options.update(jax_internals.plain_jit_options(eqn))
            given, wanted = jax_internals.jit_shardings(eqn)
            if any(given):
                options["in_shardings"] = jax.tree.unflatten(jax.tree.structure(positional), given)
            if any(given + wanted):
                by_output = dict(zip(map(id, eqn.outvars), wanted, strict=True))
                outputs = jax_internals.opened(code).outvars
                options["out_shardings"] = rebuild([by_output.get(id(each)) for each in outputs])

    jax.jit(look, **options).trace(*args, **kwargs)
    pairs = zip(places, positional, strict=True)
    return options | {
        "donate_argnums": tuple(at for at, info in pairs if _is_donated(info)),
        "donate_argnames": tuple(name for name, info in named.items() if _is_donated(info)),
    }


def _is_donated(info: Any) -> bool:
    return any(leaf.donated for leaf in jax.tree.leaves(info))
