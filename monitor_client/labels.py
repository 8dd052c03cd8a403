"""Reads the names and labels of dimensions, given as ArviZ takes them."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np

from monitor_client import notices
from monitor_core import names
from monitor_core.protocol import limits
from monitor_core.protocol.records import Coordinate, Labels

OF_EVERY_DRAW = ("chain", "draw")
_MIDNIGHT = re.compile(r" 00:00:00([+-]\d\d:\d\d)?$")
_SHORTEST_DATE = len("2020-01-01")
_SHOWN_ITEMS = 100


class TooManyLabelsError(ValueError):
    """They are sure to pass the limit."""


def _too_many(call: str, what: str) -> TooManyLabelsError:
    return TooManyLabelsError(
        f"{call}: {what} over the limit of {limits.LABEL_BYTES // limits.MIB} MiB for labels. "
        "Leave the longest dimensions out of coords, and they keep their numbers."
    )


def read_dims(call: str, value: Any) -> dict[str, tuple[str | None, ...]]:
    example = 'dims={"z": ["county"]}'
    found = {}
    for leaf, given in _items(call, "dims", value, example, limits.PATH_CHARS):
        own = (given,) if isinstance(given, str) else given
        own = tuple(itertools.islice(own, limits.RANK + 1)) if _is_ordered(own) else (own or 0,)
        if len(own) > limits.RANK or not all(map(_is_a_dimension, own)):
            raise TypeError(
                f"{call}: dims gives {leaf!r} {short(given, 60)}. Pass a list with a name for "
                f"each of its axes, or None for one that has no name: {example}."
            )
        own = own[2:] if own[:2] == OF_EVERY_DRAW else own
        found[leaf] = tuple(each and names.valid(each) for each in own)
    return found


def read_coords(call: str, value: Any) -> dict[str, tuple[Coordinate, ...]]:
    example = 'coords={"county": ["Aitkin", "Anoka"]}'
    found, room = {}, limits.LABEL_BYTES
    for dimension, given in _items(call, "coords", value, example, limits.NAME_CHARS):
        if not dimension or not _is_ordered(given) or getattr(given, "ndim", 1) != 1:
            raise TypeError(
                f"{call}: coords gives {dimension!r} the {type(given).__name__} {short(given)}. "
                f"Pass a list with a label for each position along that dimension: {example}."
            )
        if (read := _read(given, room)) is None:
            raise _too_many(call, f"with the labels of {dimension!r}, coords is")
        labels, room = read
        found[dimension] = _labels(labels)
    return found


def short(value: Any, chars: int = 40) -> str:
    """How ``value`` begins, for an error, without the cost of printing a huge one."""
    if isinstance(value, list | tuple | Set | Mapping) and len(value) > _SHOWN_ITEMS:
        return f"of {len(value):,} items"
    return str(value)[:chars]


def of_model(model_dims: Mapping[str, Any], model_coords: Mapping[str, Any]) -> Labels:
    """A model may have long dimensions that no recorded leaf has, such as its data's."""
    found = read_dims("the model", model_dims)
    used = {name for own in found.values() for name in own if name}
    room = limits.LABEL_BYTES // 2
    kept: dict[str, tuple[Coordinate, ...]] = {}
    for name in sorted(
        used & model_coords.keys(), key=lambda name: (len(model_coords[name]), name)
    ):
        labels = model_coords[name]
        if getattr(labels, "ndim", 1) == 2:  # the levels of a MultiIndex
            labels = list(map(tuple, labels))
        if np.array_equal(labels[:1], [0]) and np.array_equal(labels, np.arange(len(labels))):
            continue
        try:
            size = len(json.dumps(own := read_coords("the model", {name: labels})))
        except TooManyLabelsError:
            size = limits.LABEL_BYTES
        if size > room:
            notices.warn(f"the labels of {name!r} are too many to store, so it keeps its numbers.")
            continue
        room, kept = room - size, kept | own
    return Labels(dims=found, coords=kept)


def _items(
    call: str, argument: str, value: Any, example: str, longest: int
) -> Iterable[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{call}: {argument} is a {type(value).__name__}, but must be a dict: {example}."
        )
    if len(value) * len('"key":[],') > limits.LABEL_BYTES:
        raise _too_many(call, f"{argument} has {len(value):,} keys, which is")
    for key, given in value.items():
        if not isinstance(key, str) or len(names.valid(key[: longest + 1])) > longest:
            raise TypeError(
                f"{call}: {argument} has the key {str(key)[:40]}, but its keys must be strings of "
                f"at most {longest:,} characters: {example}."
            )
        yield names.valid(key), given


def _is_ordered(value: Any) -> bool:
    """A set has no order, and a string would be taken letter by letter."""
    is_listed = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    is_a_set = isinstance(value, Set) and not isinstance(value, type({}.keys()))
    return is_listed and not is_a_set and not isinstance(value, str | bytes)


def _is_a_dimension(name: object) -> bool:
    return name is None or (
        isinstance(name, str) and 0 < len(names.valid(name)) <= limits.NAME_CHARS
    )


def _read(given: Any, room: int) -> tuple[list[Any], int] | None:
    """The labels and the room that is left, or None as soon as they are sure not to fit.

    ``given`` may be lazy, and even endless.
    """
    try:
        if isinstance(given, Sized) and len(given) * len("0,") > room:
            return None
    except OverflowError:
        return None
    if hasattr(given, "__array__") and not hasattr(given, "levels"):  # not pandas' MultiIndex
        given = np.asarray(given)
    labels = []
    for each in given:
        label = each if type(each) in (int, str) else _plain(each)
        if type(label) is int:
            room -= 1 + len(str(label))
        else:
            most = _SHORTEST_DATE if _is_a_time(label) else limits.NAME_CHARS
            room -= 1 + min(len(_text(label)), most)
        if room < 0:
            return None
        labels.append(label)
    return labels, room


def _labels(labels: list[Any]) -> tuple[Coordinate, ...]:
    """Numbers stay numbers, so that ``.sel(year=2020)`` works. Anything else becomes text."""
    if all(isinstance(each, int | float) and _is_exact(each) for each in labels):
        return tuple(labels)
    texts = list(map(_text, labels))
    if all(map(_is_a_time, labels)) and all(map(_MIDNIGHT.search, texts)):
        texts = [_MIDNIGHT.sub("", text) for text in texts]
    return tuple(names.valid(text[: limits.NAME_CHARS])[: limits.NAME_CHARS] for text in texts)


def _plain(label: Any) -> Any:
    if isinstance(label, np.datetime64):
        return label.astype("datetime64[us]").item()
    if isinstance(label, np.floating):
        return float(str(label))  # float32's 0.1 would be 0.10000000149011612
    is_scalar = isinstance(label, np.generic) or getattr(label, "ndim", None) == 0
    return label.item() if is_scalar and not isinstance(label, np.timedelta64) else label


def _is_exact(number: float) -> bool:
    return abs(number) < 2**63 if isinstance(number, int) else math.isfinite(number)


def _is_a_time(label: Any) -> bool:
    return hasattr(label, "timestamp")


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return " ".join(_text(_plain(part)) for part in label)
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
