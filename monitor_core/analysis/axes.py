"""Matches labels with the axes of a series' leaves.

Labels are given by a series' name, before its shapes are known. Those that do not fit are left out,
since a wrong label is worse than none, and ``misfits`` says why.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from monitor_core.protocol.records import Coordinate, Description, Labels, Leaf, Series

WARMUP = "warmup_"
_SERIES_KEPT = 64
_NNX_VALUE = re.compile(r"/value(?=(/(norm|min|max|nonfinite|histogram))?$)")


class LabelledAxis(NamedTuple):
    """One of a leaf's own axes."""

    dimension: str | None = None
    labels: tuple[Coordinate, ...] | None = None


@dataclass(frozen=True, eq=False)
class Labelling:
    """The axes of a series' leaves. It has only the leaves that have labels."""

    series: Series
    leaves: Mapping[int, tuple[LabelledAxis, ...]] = field(default_factory=dict)

    def axes(self, leaf: int) -> tuple[LabelledAxis, ...]:
        return self.leaves.get(leaf) or (LabelledAxis(),) * len(self.series.leaves[leaf].shape)

    def name(self, leaf: int, element: int) -> str:
        """Such as ``z[Aitkin]``, for an index in the flattened leaf."""
        return (self._paths[leaf] or self.series.name) + self.subscript(leaf, element)

    def subscript(self, leaf: int, element: int) -> str:
        return subscript(element, self.series.leaves[leaf].shape, self.axes(leaf))

    @cached_property
    def _paths(self) -> tuple[str, ...]:
        return shown_paths(self.series)

    @cached_property
    def coords(self) -> dict[str, tuple[Coordinate, ...]]:
        every = (axis for axes in self.leaves.values() for axis in axes)
        return {axis.dimension: axis.labels for axis in every if axis.dimension and axis.labels}

    @cached_property
    def digest(self) -> str:
        """Changes whenever the name of an element does."""
        dims = {at: [axis.dimension for axis in axes] for at, axes in self.leaves.items()}
        return blake2b(ascii((dims, self.coords)).encode(), digest_size=8).hexdigest()


def subscript(element: int, shape: tuple[int, ...], axes: Sequence[LabelledAxis] = ()) -> str:
    """Such as ``[2,1]``, for an index in the flattened array. A scalar has none."""
    if not shape:
        return ""
    index: list[object] = list(np.unravel_index(element, shape))
    for at, axis in enumerate(axes):
        if axis.labels:
            index[at] = axis.labels[index[at]]  # type: ignore[call-overload]
    return f"[{','.join(map(str, index))}]"


@lru_cache(maxsize=_SERIES_KEPT)
def shown_paths(series: Series) -> tuple[str, ...]:
    """Its leaves' paths, without the ``/value`` that Flax NNX puts after that of every weight."""
    paths = tuple(leaf.path for leaf in series.leaves)
    if len(paths) < 2 or not all(map(_NNX_VALUE.search, paths)):
        return paths
    return tuple(_NNX_VALUE.sub("", path) for path in paths)


def origin(name: str) -> str:
    """A warm-up has the labels of its draws too, and a gradient those of its value."""
    prefix, slash, last = name.removesuffix("/grad").rpartition("/")
    return prefix + slash + last.removeprefix(WARMUP)


def labelling(series: Series, *descriptions: Description) -> Labelling:
    """Where several descriptions speak of one thing, the last wins."""
    if not any(each.has_labels for each in descriptions):
        return Labelling(series)
    return _labelling(series, descriptions)


@lru_cache(maxsize=_SERIES_KEPT)
def _labelling(series: Series, descriptions: tuple[Description, ...]) -> Labelling:
    layers = _layers(descriptions)
    coords = {name: own for layer in layers for name, own in (layer.coords or {}).items()}
    sizes = {name: len(own) for name, own in coords.items()}
    leaves = {}
    for at, leaf in enumerate(series.leaves):
        axes = []
        for name, size in zip(_dimensions(series, leaf, layers), leaf.shape, strict=True):
            fits = name is not None and sizes.setdefault(name, size) == size
            axes.append(LabelledAxis(name, coords.get(name)) if name and fits else LabelledAxis())
        if any(axis.dimension for axis in axes):
            leaves[at] = tuple(axes)
    return Labelling(series, leaves)


def misfits(forms: Sequence[Series], description: Description) -> Iterator[str]:
    """A user's labels that fit none of the forms of a series, and why."""
    leaves = [(form, leaf) for form in forms for leaf in form.leaves]
    for key, own in (description.dims or {}).items():
        shapes = [leaf.shape for form, leaf in leaves if key in _keys(form, leaf)]
        if not shapes:
            known = sorted({leaf.path or form.name for form, leaf in leaves})
            yield f"dims has {key!r}, but the series has no such leaf. It has {known[:10]}."
        elif all(len(shape) < len(own) for shape in shapes):
            yield (
                f"dims gives {key!r} the dimensions {list(own)}, but one row of it has the shape "
                f"{shapes[0]}. Name only those axes, and not the chain or the step."
            )
    layers = _layers([description])
    sizes: dict[str | None, dict[int, str]] = {}
    for form, leaf in leaves:
        for name, size in zip(_dimensions(form, leaf, layers), leaf.shape, strict=True):
            sizes.setdefault(name, {})[size] = leaf.path or form.name
    for name, labels in (description.coords or {}).items():
        if name not in sizes:
            yield f'no leaf has the dimension {name!r}. Say which do: dims={{"z": [{name!r}]}}.'
        elif len(labels) not in sizes[name] or (len(forms) == 1 and len(sizes[name]) > 1):
            size, path = next(each for each in sizes[name].items() if each[0] != len(labels))
            yield (
                f"coords has {len(labels):,} labels for {name!r}, along which {path!r} has "
                f"{size:,} elements. Pass one for each."
            )


def _layers(descriptions: Sequence[Description]) -> list[Labels]:
    """The weakest first: whatever a user says wins over what a model implies."""
    return [*(each.implied for each in descriptions if each.implied), *descriptions]


def _keys(series: Series, leaf: Leaf) -> tuple[str, ...]:
    """What ``dims`` may call a leaf: its path, or its name in ``open_run`` or on the page."""
    if leaf.path:
        return leaf.path, leaf.path.replace("/", ".")
    return "", "value", series.name, origin(series.name)


def _dimensions(series: Series, leaf: Leaf, layers: Sequence[Labels]) -> list[str | None]:
    keys = _keys(series, leaf)
    found: list[str | None] = [None] * len(leaf.shape)
    for layer in layers:
        for at in range(len(found)):  # as in ArviZ, coords may label an axis that has no name
            if (default := f"{keys[1]}_dim_{at}") in (layer.coords or ()):
                found[at] = default
        own = next((layer.dims[key] for key in keys if layer.dims and key in layer.dims), ())
        if len(own) <= len(found):
            found[: len(own)] = [name or before for name, before in zip(own, found, strict=False)]
    return found
