"""This module turns any config into strict JSON, and stops before it is too large."""

import argparse
import dataclasses
import enum
import json
import math
import os
import sys
from collections.abc import Mapping, MutableSequence, Sequence, Set, ValuesView
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from pydantic import JsonValue

from monitor_core import interrupts, masking
from monitor_core.protocol import limits

_DEPTH = 32
_ARRAY_ELEMENTS = 1_000
_ITEM_BYTES = 2  # the comma and the space after an item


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
