"""Each module here monitors one library's loop with one line.

A module loads on first use, and needs its library: ``pip install "jax-monitor[numpyro]"``.

- ``_monitor`` is the interface that all are written on, and gives the shape that they share.
- ``_samplers`` records any sampler's draws, and ends its loop once they have converged.
- ``_<library>_internals`` has all that we rely on and the library does not promise. Meet a new
  release there. Optax has none, since its public API is enough.
"""

from importlib import import_module
from types import ModuleType

__all__ = ["blackjax", "netket", "numpyro", "optax", "pymc"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
