"""Each module here monitors one library's loop with one line.

A module loads on first use, and needs its library: ``pip install "jax-monitor[numpyro]"``. All are
written on the interface in ``_monitor.py``, which also gives the shape that they share.
"""

from importlib import import_module
from types import ModuleType

__all__ = ["blackjax", "netket", "numpyro", "optax", "pymc"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
