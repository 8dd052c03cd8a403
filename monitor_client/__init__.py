"""Watch a jitted JAX loop from a browser.

The names in ``__all__`` are the whole public interface. They load on first use, so that the
server can import the protocol from this package without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monitor_client.runs import Run, run
    from monitor_client.tracing.buffering.marking import buffered
    from monitor_client.tracing.calls import is_traced, progress, snapshot

__all__ = ["Run", "buffered", "is_traced", "progress", "run", "snapshot"]

_HOMES = {
    "Run": "runs",
    "run": "runs",
    "buffered": "tracing.buffering.marking",
    "is_traced": "tracing.calls",
    "progress": "tracing.calls",
    "snapshot": "tracing.calls",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
