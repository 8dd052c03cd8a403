"""What the integrations share: their options, the names of their series, and fresh fits."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import names, runtime
from monitor_client.lifecycle import active
from monitor_client.recording.packed import MonitorTag
from monitor_client.tracing.arguments import is_tracer

_serials = itertools.count()


def new_tag(all_chains: bool = True) -> MonitorTag:
    return MonitorTag(next(_serials), all_chains)


@dataclass(frozen=True)
class Options:
    every: int
    prefix: str

    @classmethod
    def check(cls, every: object, name: object) -> Self:
        if not isinstance(every, int | np.integer) or isinstance(every, bool):
            raise TypeError(f"monitor(): every is {every!r}, but must be an int, such as every=10.")
        if every < 1:
            raise ValueError(
                f"monitor(): every is {every}, but must be at least 1. To record nothing, set "
                "JAX_MONITOR_DISABLED=1."
            )
        return cls(int(every), "" if name is None else f"{names.check('monitor', name)}/")

    def draws(self, warmup: bool) -> str:
        return f"{self.prefix}{'warmup_' if warmup else ''}posterior"

    def statistics(self, warmup: bool) -> str:
        return f"{self.prefix}{'warmup_' if warmup else ''}sample_stats"


def strings(argument: str, value: object) -> tuple[str, ...]:
    """One string, or several."""
    items = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not items or not all(isinstance(item, str) for item in items):
        raise TypeError(f"monitor(): {argument} is {value!r}. Pass a list of one or more names.")
    return tuple(dict.fromkeys(map(str, items)))


def restart(series: Iterable[str], chains: Sequence[int] | None = None, wait: bool = True) -> None:
    """The next rows of ``series`` are of a fresh fit. In a callback, it must not ``wait``."""
    if wait:
        runtime.wait_for_rows()
    with suppress(Exception):  # a run that cannot be opened is reported with its first row
        if recorder := active.current():
            for name in series:
                recorder.fits.restart(name, chains)


def is_staged() -> bool:
    """Whether code here runs later, as under ``jit``. Under a bare ``vmap`` it runs at once."""
    return is_tracer(jnp.zeros(()) + 0)


def for_each_chain(statistics: dict[str, Any], chain: Any) -> dict[str, Any]:
    """With a vector of chains, a statistic that they share is repeated for each."""
    if not np.ndim(chain):
        return statistics
    spread = lambda x: x if np.ndim(x) else jnp.broadcast_to(x, np.shape(chain))
    return jax.tree.map(spread, statistics)  # type: ignore[no-any-return]


def aside(tree: Any, due: jax.Array) -> Any:
    """``tree`` where ``due`` holds, as a copy that XLA computes apart from the original.

    A value that goes straight to a callback must be stored, which changes how XLA fuses the
    user's operations on it, and so their last bit. For a ``select`` it repeats the work instead.
    """
    copy = lambda x: jnp.where(due, x, jnp.zeros_like(x)) if _is_inexact_tracer(x) else x
    return jax.tree.map(copy, tree)


def _is_inexact_tracer(x: Any) -> bool:
    return is_tracer(x) and jnp.issubdtype(x.dtype, jnp.inexact)
