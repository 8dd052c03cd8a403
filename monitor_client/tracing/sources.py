"""Finds the user's own line behind an equation.

JAX caches the jaxpr of a jitted function, with the stack of whoever called it first. So only the
frames inside that function say anything of an equation, and the rest comes from those around it.
"""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from monitor_client.tracing import jax_internals

_TRACED = ("tracing", "buffering", "nans", "probing", "watching", "integrations")
_CORE = ("jax", "jaxlib", "numpy", *(f"monitor_client.{name}" for name in _TRACED))
_LIBRARIES = ("flax", "equinox", "optax", "blackjax", "numpyro", "keras")


class Site(NamedTuple):
    """One call or operator in a source file."""

    file: str
    line: int
    instruction: int


def site_of(eqns: Sequence[JaxprEqn]) -> Site | None:
    """Of the last of ``eqns``, each of which holds the next. A library's, if the user has none."""
    sites = [Site(*frame) for eqn in reversed(eqns) for frame in jax_internals.frames(eqn)]
    for folders in (installed(), _folders(_CORE + _LIBRARIES), _folders(_CORE)):
        if found := [each for each in sites if not each.file.startswith(folders)]:
            return found[0]
    return None


def own_site_of(eqns: Sequence[JaxprEqn]) -> Site | None:
    """The same, but in place of a library's, the user's call that has led here."""
    found = site_of(eqns)
    if found and not found.file.startswith(_folders(_CORE + _LIBRARIES)):
        return found
    callers = (Site(x.f_code.co_filename, x.f_lineno, x.f_lasti) for x in jax_internals.stack())
    return next((each for each in callers if not each.file.startswith(installed())), found)


@functools.cache
def installed() -> tuple[str, ...]:
    """The folders whose code is not the user's."""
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
