"""This module turns one of NumPyro's objects into a monitored one."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from monitor_client.integrations._monitor import Monitor


def choose(sites: tuple[str, ...] | None, values: Any) -> Any:
    if sites is None:
        return values
    known = list(values) if isinstance(values, Mapping) else []
    if unknown := [site for site in sites if site not in known]:
        raise ValueError(
            f"monitor(): sites has {unknown[0]!r}, which this fit does not have. "
            f"Choose from {sorted(known)}, or leave sites out."
        )
    return {site: values[site] for site in sites}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WrappedState:
    """One of NumPyro's states, which it passes for, with what we add to the loop's carry."""

    inner: Any
    monitor_counters: Any
    """A plainer name might hide a field of the inner state."""
    plan: Any = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        """JAX makes one from the results of each compiled call, as under NumPyro's own bar."""
        self.plan.monitor.between_iterations(getattr(self.monitor_counters, "tape", None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getitem__(self, key: Any) -> Any:
        return self.inner[key]

    def _replace(self, **fields: Any) -> "WrappedState":
        return WrappedState(self.inner._replace(**fields), self.monitor_counters, self.plan)


class Monitored:
    """Goes before the object's own class, which may be the user's subclass.

    The object is changed in place, so that ignoring what ``monitor`` returns still works.
    """

    _monitoring: Monitor
    _monitoring_sites: tuple[str, ...] | None
    _monitoring_extends: bool

    @classmethod
    def adopt(
        cls, inference: Any, monitor: Monitor, sites: tuple[str, ...] | None, extends: bool
    ) -> None:
        # As for a copy: NumPyro then drops the functions that it has compiled without us.
        vars(inference).update(inference.__getstate__())
        if not isinstance(inference, cls):
            inference.__class__ = _mixed(cls, type(inference))  # type: ignore[arg-type]
        inference._monitoring, inference._monitoring_sites = monitor, sites
        inference._monitoring_extends = extends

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
