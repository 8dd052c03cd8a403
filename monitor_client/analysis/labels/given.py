"""Reads ``dims`` and ``coords`` as ArviZ takes them, into the form in which they are stored."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from monitor_client import names, notices
from monitor_client.protocol import limits
from monitor_client.protocol.records import Coordinate, Labels

_OF_EVERY_DRAW = ("chain", "draw")
_MIDNIGHT = re.compile(r" 00:00:00([+-]\d\d:\d\d)?$")


def dims(call: str, value: Any) -> dict[str, tuple[str | None, ...]]:
    example = 'dims={"z": ["county"]}'
    found = {}
    for leaf, given in _items(call, "dims", value, example, limits.PATH_CHARS):
        own = (given,) if isinstance(given, str) else given
        own = tuple(own) if _is_ordered(own) else (own or 0,)
        if len(own) > limits.RANK or not all(map(_is_a_dimension, own)):
            raise TypeError(
                f"{call}: dims gives {leaf!r} {str(given)[:60]}. Pass a list with a name for each "
                f"of its axes, or None for one that has no name: {example}."
            )
        own = own[2:] if own[:2] == _OF_EVERY_DRAW else own
        found[leaf] = tuple(each and names.valid(each) for each in own)
    return found


def coords(call: str, value: Any) -> dict[str, tuple[Coordinate, ...]]:
    example = 'coords={"county": ["Aitkin", "Anoka"]}'
    found = {}
    for dimension, given in _items(call, "coords", value, example, limits.NAME_CHARS):
        if not dimension or not _is_ordered(given) or getattr(given, "ndim", 1) != 1:
            raise TypeError(
                f"{call}: coords gives {dimension!r} the {type(given).__name__} {str(given)[:40]}. "
                f"Pass a list with a label for each position along that dimension: {example}."
            )
        found[dimension] = _labels(given)
    return found


def implied(model_dims: Mapping[str, Any], model_coords: Mapping[str, Any]) -> Labels:
    """A model's. It may have long dimensions that no recorded leaf has, such as its data's."""
    found = dims("the model", model_dims)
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
        own = coords("the model", {name: labels})
        if (size := len(json.dumps(own))) > room:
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
    for key, given in value.items():
        if not isinstance(key, str) or len(names.valid(key)) > longest:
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


def _labels(given: Any) -> tuple[Coordinate, ...]:
    """Numbers stay numbers, so that ``.sel(year=2020)`` works. Anything else becomes text."""
    if hasattr(given, "__array__") and not hasattr(given, "levels"):  # not pandas' MultiIndex
        given = np.asarray(given)
    labels = [_plain(each) for each in given]
    if all(isinstance(each, int | float) and _is_exact(each) for each in labels):
        return tuple(labels)
    texts = list(map(_text, labels))
    if all(map(_is_a_time, labels)) and all(map(_MIDNIGHT.search, texts)):
        texts = [_MIDNIGHT.sub("", text) for text in texts]
    return tuple(names.valid(text)[: limits.NAME_CHARS] for text in texts)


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
