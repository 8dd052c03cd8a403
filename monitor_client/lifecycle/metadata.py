"""What a run stores besides its rows: its config, tags, note, command line, versions and commit."""

import argparse
import dataclasses
import enum
import json
import math
import os
import platform
import re
import reprlib
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, MutableSequence, Sequence, Set, ValuesView
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from pydantic import JsonValue

from monitor_core import interrupts, masking, names
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Origin, Process
from monitor_core.protocol.records import (
    HIGHEST_COUNT,
    Checkout,
    Coordinate,
    Description,
    RunUpdate,
)

_PACKAGES = ("jax-monitor", "jax", "jaxlib", "numpy")
_TAGS_WITH_REPEATS = 100 * limits.TAGS
_DEPTH = 32
_ARRAY_ELEMENTS = 1_000
_ITEM_BYTES = 2  # the comma and the space after an item
_GIT_SECONDS = 1.0
_INSTALLED = {"site-packages", "dist-packages"}


def checked_config(call: str, config: object) -> JsonValue:
    with suppress(TooLargeError):
        if len(json.dumps(kept := to_json(config))) <= limits.CONFIG_BYTES:
            return kept
    raise ValueError(
        f"{call}(): config takes more than the limit of {limits.CONFIG_BYTES:,} bytes as JSON. "
        "Keep settings in config, and record data with snapshot()."
    )


def checked_chains(given: object) -> Description:
    """Arrays are broadcast, and flattened as nested ``vmap``s number their lanes."""
    fix = 'Write it as chains={"lr": rates, "seed": seeds}, with the arrays that vmap gets.'
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"run(): chains is {reprlib.repr(given)}, but must be a dict. {fix}")
    arrays = {}
    for name, value in given.items():
        try:
            array = arrays[names.check("run", name)] = np.asarray(value)
        except (TypeError, ValueError):  # such as for PRNG keys, or ragged lists
            array = np.array(np.nan)
        numbers = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
        if not (array.dtype.kind in "UO" or (numbers and np.isfinite(array).all())):
            raise TypeError(
                f"run(): chains has {reprlib.repr(name)}, which must be a name with an array of "
                f"finite numbers or of texts. For PRNG keys, pass their seeds. {fix}"
            )
    shapes = {name: array.shape for name, array in arrays.items()}
    try:
        if len({len(shape) for shape in shapes.values() if shape}) != 1:
            raise ValueError
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"run(): the settings in chains have the shapes {shapes}, but each needs a value for "
            "every lane. For all pairs of two, use jnp.meshgrid(rates, seeds, indexing='ij')."
        ) from None
    if not 0 < math.prod(shape) <= limits.CHAINS:
        raise ValueError(
            f"run(): chains has {math.prod(shape):,} lanes. Pass from 1 to {limits.CHAINS:,}."
        )
    flat = {name: np.broadcast_to(array, shape).ravel() for name, array in arrays.items()}
    description = Description(chains={name: tuple(map(_setting, x)) for name, x in flat.items()})
    if description.nbytes > limits.LABEL_BYTES:
        raise ValueError(
            f"run(): chains takes over {limits.LABEL_BYTES // limits.MIB} MiB as JSON, the limit. "
            "Keep the settings that all lanes share in config."
        )
    return description


def _setting(value: Any) -> Coordinate:
    if isinstance(value, np.generic) and value.dtype.kind in "fV":
        return float(str(value))  # float32's 0.1 would be 0.10000000149011612
    value = value.item() if isinstance(value, np.generic) else value
    is_exact = isinstance(value, int | float) and abs(value) <= HIGHEST_COUNT
    return value if is_exact else masking.name(str(value))[: limits.NAME_CHARS]


def origin(config: object, process: Process | None = None) -> Origin:
    kept = checked_config("run", config)
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return Origin(
        started=time.time(),
        config=kept,
        command=masking.command(sys.orig_argv or sys.argv),
        versions=versions,
        host=names.valid(platform.node()),
        process=process,
        git=_checkout(),
    )


def script_name() -> str:
    if "ipykernel" in sys.modules:
        return names.valid(Path(os.environ.get("JPY_SESSION_NAME") or "notebook").stem)
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return names.valid(name) if name and not name.startswith("-") else "python"


def checked_update(call: str, config: object, tags: object, note: object) -> RunUpdate:
    added = checked_config(call, config)
    if not isinstance(added, dict | None):
        raise TypeError(
            f"{call}(): config must have named settings, and {type(config).__name__} has none. "
            'Write it as config={"name": value}.'
        )
    return RunUpdate(
        config=added,
        tags=None if tags is None else _tags(call, tags),
        note=None if note is None else _note(call, note),
    )


def _tags(call: str, given: object) -> tuple[str, ...]:
    fix = 'Write it as tags=["baseline", "gpu"].'
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
        raise TypeError(
            f"{call}(): tags must be a list of strings, not {reprlib.repr(given)}. {fix}"
        )
    tags = {}
    for count, tag in enumerate(given):
        if not isinstance(tag, str):
            raise TypeError(f"{call}(): tags has {reprlib.repr(tag)}, which is not a string. {fix}")
        if not 0 < len(text := tag.strip()) <= limits.NAME_CHARS:
            raise ValueError(
                f"{call}(): a tag is {f'{len(text):,} characters long' if text else 'blank'}. "
                f"Use between 1 and {limits.NAME_CHARS} characters."
            )
        tags[masking.name(text)] = True
        if len(tags) > limits.TAGS or count > _TAGS_WITH_REPEATS:
            raise ValueError(f"{call}(): there are too many tags. Use at most {limits.TAGS}.")
    return tuple(tags)


def _note(call: str, given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{call}(): note must be a string, not {type(given).__name__}.")
    if len(given) > limits.NOTE_CHARS:
        raise ValueError(
            f"{call}(): note has {len(given):,} characters. Use at most {limits.NOTE_CHARS:,}."
        )
    return masking.text(given)[: limits.NOTE_CHARS]


class TooLargeError(Exception):
    pass


def to_json(value: object) -> JsonValue:
    """A readable form of any value, without its secrets. What has no JSON form is kept as text.

    Raises TooLargeError as soon as it is clear that the result would be over the limit.
    """
    return masking.config(_Conversion().of(value, ()))


class _Conversion:
    def __init__(self) -> None:
        self._bytes = 0

    def of(self, value: object, parents: tuple[int, ...]) -> JsonValue:
        if id(value) in parents or len(parents) > _DEPTH:
            return self._counted("...")
        try:
            plain = _plain(value)
            if not isinstance(plain, dict | list):
                return self._counted(plain)
            self._count(_ITEM_BYTES * max(len(plain), 1))
            inside = (*parents, id(value))
            if isinstance(plain, list):
                return [self.of(item, inside) for item in plain]
            items: dict[str, JsonValue] = {}
            for key, item in plain.items():
                label = str(key)
                while label in items:  # 1 and "1" are different keys
                    label += "'"
                self._counted(label)
                items[label] = self.of(item, inside)
            return items
        except Exception as error:
            if isinstance(error, TooLargeError) or interrupts.raised(error):
                raise
            return self._counted(f"<{type(value).__name__}>")

    def _counted(self, value: str | float | None) -> str | float | None:
        self._count(len(value) + 2 if isinstance(value, str) else len(repr(value)))
        return value

    def _count(self, nbytes: int) -> None:
        self._bytes += nbytes
        _check_fits(self._bytes)


def _check_fits(nbytes: int) -> None:
    if nbytes > limits.CONFIG_BYTES:
        raise TooLargeError


def _plain(value: Any) -> dict[Any, Any] | list[Any] | str | float | None:
    """One level of ``value`` in built-in types."""
    if type(value) is int and value.bit_length() <= 64:  # a large config is mostly of these
        return value
    if type(value) in (list, dict):
        return cast("list[Any] | dict[Any, Any]", value)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() <= 64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return str(value.__name__)
    if isinstance(value, Mapping | ValuesView | Set | MutableSequence | tuple | bytes):
        _check_fits(len(value) * (1 if isinstance(value, bytes | bytearray) else _ITEM_BYTES + 1))
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.Container):
        return _plain_omegaconf(value, omegaconf)
    if (library := sys.modules.get("ml_collections")) and isinstance(value, library.FieldReference):
        return _plain(value.get())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return _plain_array(value)
    if isinstance(shape := getattr(value, "shape", None), tuple):  # a table
        _check_fits(math.prod(shape) * (_ITEM_BYTES + 1))
    for method in ("_asdict", "model_dump", "to_dict"):
        if hasattr(type(value), method):
            return dict(getattr(value, method)())
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, MutableSequence | ValuesView | tuple) and not isinstance(value, bytearray):
        return list(value)
    return str(value)


def _plain_omegaconf(node: Any, omegaconf: Any) -> dict[Any, Any] | list[Any]:
    """A value that is missing, or cannot be resolved, stays as it was written."""
    raw, is_list = omegaconf.OmegaConf.to_container(node, resolve=False), isinstance(node, Sequence)
    items = dict(enumerate(raw) if is_list else raw)
    for key in items:
        with interrupts.suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = node[key]
    return list(items.values()) if is_list else items


def _plain_array(value: Any) -> dict[Any, Any] | list[Any] | str | float | None:
    if math.prod(value.shape) <= _ARRAY_ELEMENTS:
        with suppress(TypeError):  # PRNG keys and tracers have no NumPy form
            items = np.asarray(value).tolist()
            return str(items) if isinstance(items, np.generic) else _plain(items)
    return f"{value.dtype}{list(value.shape)}"


def _checkout() -> Checkout | None:
    """The commit of the script's folder, or else of the working one. None if git knows neither.

    Untracked files do not make a tree dirty: the store and the outputs are often among them.
    """
    for folder in filter(_may_be_tracked, dict.fromkeys([_script_folder(), "."])):
        status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
        if status is None:  # a huge tree, or a slow disk
            found = re.fullmatch(r"([0-9a-f]+)\s*", _git(folder, "rev-parse", "HEAD") or "")
            return Checkout(commit=found[1]) if found else None
        if found := re.search(r"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE):
            return Checkout(commit=found[1], dirty=bool(re.search("^[^#]", status, re.MULTILINE)))
    return None


def _script_folder() -> str:
    """A launcher that is installed, such as a notebook's kernel, is not the user's code."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "none")
    installed = _INSTALLED.intersection(script.parts) or script.is_relative_to(sys.prefix)
    return "." if installed or not script.is_absolute() else str(script.parent)


def _may_be_tracked(folder: str) -> bool:
    """Where git is not installed, merely calling it can open a dialog, as on macOS."""
    try:
        path = Path(folder).resolve()
        return any((each / ".git").exists() for each in (path, *path.parents))
    except OSError as error:
        if interrupts.raised(error):
            raise
        return False


def _git(folder: str, *arguments: str) -> str | None:
    """Empty if git fails, and None if it takes too long."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        if interrupts.raised(error):
            raise
        return None if isinstance(error, subprocess.TimeoutExpired) else ""
    return done.stdout.decode(errors="replace")
