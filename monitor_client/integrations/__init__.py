"""One line that monitors a library's loop: ``numpyro``, ``blackjax`` and ``optax``.

Each module loads on first use, and needs its library: ``pip install "jax-monitor[numpyro]"``.
"""

from importlib import import_module
from types import ModuleType

__all__ = ["blackjax", "numpyro", "optax"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
