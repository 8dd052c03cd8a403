"""Turning one of NumPyro's objects into a monitored one."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax

from monitor_client.integrations._fits import Options, is_staged, new_tag
from monitor_client.lifecycle import active
from monitor_client.recording.packed import MonitorTag
from monitor_client.tracing import stopping
from monitor_client.tracing.calls import is_traced


@dataclass(frozen=True)
class Settings:
    options: Options
    sites: tuple[str, ...] | None
    tag: MonitorTag

    def choose(self, values: Any) -> Any:
        if self.sites is None:
            return values
        known = list(values) if isinstance(values, Mapping) else []
        if unknown := [site for site in self.sites if site not in known]:
            raise ValueError(
                f"monitor(): sites has {unknown[0]!r}, which this fit does not have. "
                f"Choose from {sorted(known)}, or leave sites out."
            )
        return {site: values[site] for site in self.sites}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WrappedState:
    """One of NumPyro's states, which it passes for, with what we add to the loop's carry."""

    inner: Any
    counters: Any
    plan: Any = dataclasses.field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getitem__(self, key: Any) -> Any:
        return self.inner[key]

    def _replace(self, **fields: Any) -> "WrappedState":
        return WrappedState(self.inner._replace(**fields), self.counters, self.plan)


class Monitored:
    """Goes before the object's own class, which may be the user's subclass.

    The object is changed in place, so that ignoring what ``monitor`` returns still works.
    """

    _monitoring: Settings

    @classmethod
    def adopt(cls, inference: Any, options: Options, sites: tuple[str, ...] | None) -> None:
        # As for a copy: NumPyro then drops the functions that it has compiled without us.
        vars(inference).update(inference.__getstate__())
        if not isinstance(inference, cls):
            inference.__class__ = _mixed(cls, type(inference))  # type: ignore[arg-type]
        inference._monitoring = Settings(options, sites, new_tag())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is of the plain object, which loads without this package."""
        state = dict(self.__getstate__())  # type: ignore[call-overload]
        state = {key: value for key, value in state.items() if not key.startswith("_monitoring")}
        return object.__new__, (type(self).__bases__[1],), self._plain(state)

    def _plain(self, state: dict[str, Any]) -> dict[str, Any]:
        return state


@functools.cache
def _mixed(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {"__doc__": plain.__doc__})


@contextmanager
def fitting(arguments: Any) -> Iterator[bool]:
    """Gives whether the fit runs now. Under ``jit`` or ``vmap`` it cannot be stopped."""
    active.prepare()
    now = not (is_traced(arguments) or is_staged())
    with stopping.heeded() if now else nullcontext():
        yield now
