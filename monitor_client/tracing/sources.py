"""This module finds the user's own line behind an equation, and the pass that it belongs to.

JAX caches the jaxpr of a jitted function, with the stack of whoever called it first. So only the
frames inside that function say anything of an equation, and the rest comes from those around it.
"""

import functools
import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

_TRACED = ("tracing", "buffering", "nans", "watching", "integrations")
_CORE = ("jax", "jaxlib", "numpy", *(f"monitor_client.{name}" for name in _TRACED))
_LIBRARIES = ("flax", "equinox", "optax", "blackjax", "numpyro")
_TRACING = "trace_to_jaxpr"
"""How the function begins in which JAX traces a jitted one. From 0.10 on, stacks end before it."""


class Site(NamedTuple):
    """One call or operator in a source file."""

    file: str
    line: int
    instruction: int


def site_of(eqns: Sequence[JaxprEqn]) -> Site | None:
    """Of the last of ``eqns``, each of which holds the next. A library's, if the user has none."""
    sites = [each for eqn in reversed(eqns) for each in _sites(eqn)]
    for folders in (_installed(), _folders(_CORE + _LIBRARIES), _folders(_CORE)):
        if found := [each for each in sites if not each.file.startswith(folders)]:
            return found[0]
    return None


def is_backward(eqns: Sequence[JaxprEqn]) -> bool:
    """What ``checkpoint`` computes again is still of the forward pass."""
    return "transpose(" in _scope(eqns).rpartition("rematted_computation")[2]


def is_differentiated(eqns: Sequence[JaxprEqn]) -> bool:
    return "jvp(" in _scope(eqns)


def _scope(eqns: Sequence[JaxprEqn]) -> str:
    return "/".join(str(eqn.source_info.name_stack) for eqn in eqns)


def _sites(eqn: JaxprEqn) -> Iterator[Site]:
    if stack := eqn.source_info.traceback:
        frames = zip(*stack.raw_frames(), strict=True)
        for code, at in itertools.takewhile(
            lambda f: not f[0].co_name.startswith(_TRACING), frames
        ):
            yield Site(code.co_filename, stack.code_addr2line(code, at), at)


@functools.cache
def _installed() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), site.getusersitepackages()]
    return *(os.path.join(path, "") for path in paths), *_folders(_CORE + _LIBRARIES)


def _folders(packages: Sequence[str]) -> tuple[str, ...]:
    """With Python's own, and the code that it makes for a dataclass."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    folders = (file.removesuffix("__init__.py") for file in files if file)  # or a lone module
    return (
        *folders,
        "<frozen ",
        *(sys.modules[n].__file__ or "" for n in ("contextlib", "functools")),
    )
