"""This module turns a process's config, command line and versions into strict JSON for its run."""

import argparse
import dataclasses
import enum
import json
import math
import os
import platform
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import JsonValue

from monitor_client.protocol import limits
from monitor_client.protocol.messages import Origin, Process

_PACKAGES = ("jax-monitor", "jax", "jaxlib", "numpy")
_DEPTH = 32
_ARRAY_ELEMENTS = 1_000
_HIDDEN = "***"
_SECRET_FLAG = r"--?(?:[\w-]*[-_])?(?:token|password|secret|api[-_]?key)"


def origin(config: object, token: str | None, process: Process | None = None) -> Origin:
    kept = to_json(config, token)
    if (size := len(json.dumps(kept))) > limits.CONFIG_BYTES:
        raise ValueError(
            f"run(): config takes {size:,} bytes as JSON, over the limit of "
            f"{limits.CONFIG_BYTES:,}. Keep settings in config, and record data with snapshot()."
        )
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Origin(
        started=time.time(),
        config=kept,
        command=command(sys.orig_argv or sys.argv, token),
        versions=versions,
        host=text(platform.node()),
        process=process,
    )


def script_name() -> str:
    if "ipykernel" in sys.modules:
        return text(Path(os.environ.get("JPY_SESSION_NAME") or "notebook").stem)
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return text(name) if name and not name.startswith("-") else "python"


def command(arguments: list[str], token: str | None) -> tuple[str, ...]:
    """The command line without our token, or anything else that is passed as a secret."""
    kept = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(_SECRET_FLAG, before, re.IGNORECASE):
            kept.append(_HIDDEN)
        else:
            shown = re.sub(rf"(?i)^({_SECRET_FLAG}=).*", rf"\1{_HIDDEN}", argument)
            kept.append(text(shown, token))
    return tuple(kept)


def text(value: str, token: str | None = None) -> str:
    """``value`` as valid Unicode (file names need not be), with tokens hidden."""
    value = re.sub(r"([?&]token=)[^&\s]+", rf"\1{_HIDDEN}", value)
    if token:
        value = re.sub(rf"(?<![^\W_]){re.escape(token)}(?![^\W_])", _HIDDEN, value)
    return value.encode(errors="backslashreplace").decode()


def to_json(value: object, token: str | None = None, parents: tuple[int, ...] = ()) -> JsonValue:
    """A readable form of any value. Never raises: what has no JSON form is kept as its repr."""
    if id(value) in parents or len(parents) > _DEPTH:
        return "..."
    try:
        plain = _plain(value)
        inside = (*parents, id(value))
        if isinstance(plain, dict):
            items: dict[str, JsonValue] = {}
            for key, item in plain.items():
                label = text(str(key))
                while label in items:  # 1 and "1" are different keys
                    label += "'"
                items[label] = to_json(item, token, inside)
            return items
        if isinstance(plain, list):
            return [to_json(item, token, inside) for item in plain]
        return text(plain, token) if isinstance(plain, str) else plain
    except Exception:
        return f"<{type(value).__name__}>"


def _plain(value: Any) -> dict[Any, Any] | list[Any] | str | float | None:
    """One level of ``value`` in built-in types."""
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
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return _plain_array(value)
    for method in ("_asdict", "model_dump", "to_dict"):
        if hasattr(type(value), method):
            return dict(getattr(value, method)())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(value)
    return str(value)


def _plain_array(value: Any) -> dict[Any, Any] | list[Any] | str | float | None:
    if math.prod(value.shape) <= _ARRAY_ELEMENTS:
        with suppress(TypeError):  # PRNG keys and tracers have no NumPy form
            items = np.asarray(value).tolist()
            return str(items) if isinstance(items, np.generic) else _plain(items)
    return f"{value.dtype}{list(value.shape)}"
