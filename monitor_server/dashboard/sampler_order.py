"""Searches and sorts all the elements of a series of draws, for the table to take a page of."""

import io
import math
import zipfile
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from monitor_core.analysis import Work, estimates
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.estimates import Estimator
from monitor_core.analysis.values import ranked
from monitor_core.protocol.records import Array
from monitor_server.diagnostics.cache import Cache

_NAMES_AT_ONCE = 2000
_INDEX_CHARACTERS = set("0123456789[],")


def _quantile(share: float) -> Callable[[Estimator], Array]:
    return lambda each: estimates.quantiles(each.draws, [share])[0]


def _sd(each: Estimator) -> Array:
    if each.draws[0].size < 2:
        return np.full(len(each.draws), math.nan)
    return each.draws.std(axis=(1, 2), ddof=1)  # type: ignore[no-any-return]


FIGURES: dict[str, Callable[[Estimator], Array]] = {
    "mean": lambda each: each.draws.mean(axis=(1, 2)),
    "sd": _sd,
    "q5": _quantile(0.05),
    "q50": _quantile(0.5),
    "q95": _quantile(0.95),
    "mcse": Estimator.mcse,
    "r_hat": Estimator.r_hat,
    "ess_bulk": Estimator.ess_bulk,
    "ess_tail": Estimator.ess_tail,
}
_IN_STEP_WITH = {"ess_per_second": "ess_bulk"}
ORDERS = rf"^(-?({'|'.join(['name', *FIGURES, *_IN_STEP_WITH])}))?$"


def matching(draws: Draws, query: str) -> Work[Array]:
    """The positions of those whose names have all its words."""
    elements, found = draws.elements, [np.empty(0, int)]
    for leaf, start, stop in zip(
        elements.leaves, elements.starts, elements.starts[1:], strict=False
    ):
        path = (elements.series.leaves[leaf].path or elements.series.name).casefold()
        if not (words := [word for word in query.casefold().split() if word not in path]):
            found.append(np.arange(start, stop))
        elif leaf in draws.labels.leaves or all(map(_INDEX_CHARACTERS.intersection, words)):
            for first in range(start, stop, _NAMES_AT_ONCE):
                some = range(first, min(first + _NAMES_AT_ONCE, stop))
                names = ((at, draws.name(at).casefold()) for at in some)
                found.append(np.array([at for at, n in names if all(w in n for w in words)], int))
                yield
    return np.concatenate(found)


def sort(
    draws: Draws, positions: Array, order: str, cache: Cache, key: str, version: str
) -> Work[Array]:
    """What cannot be estimated comes last either way.

    A large model's figures take a while, so they are kept in ``cache`` for its other pages.
    """
    figure, sign = order.removeprefix("-"), -1 if order.startswith("-") else 1
    if not figure or not len(positions):
        return positions
    if figure == "name":
        series = draws.elements.series
        parts = {leaf: positions[places] for leaf, places, _ in draws.elements.by_leaf(positions)}
        leaves = sorted(parts, key=lambda leaf: ranked(series.leaves[leaf].path))
        for leaf in leaves:
            if any(axis.labels for axis in draws.labels.axes(leaf)):
                parts[leaf] = _by_label(draws, leaf, parts[leaf])
                yield
        return np.concatenate([parts[leaf] for leaf in leaves])[::sign]
    figure = _IN_STEP_WITH.get(figure, figure)
    key = f"{figure} of {key}"
    if (values := _load(cache, key, version)) is None:
        values = yield from draws.estimate(positions, FIGURES[figure])
        if len(values) > ELEMENTS:
            np.savez(file := io.BytesIO(), version=version, values=values)
            cache.write(key, file.getvalue())
    return positions[np.argsort(sign * values, kind="stable")]


def _by_label(draws: Draws, leaf: int, positions: Array) -> Array:
    first, shape = draws.elements.position(leaf, 0), draws.elements.series.leaves[leaf].shape
    keys = list(np.unravel_index(positions - first, shape))
    for at, (_, labels) in enumerate(draws.labels.axes(leaf)):
        if labels:
            ranks = [ranked(str(label)) for label in labels]
            keys[at] = np.argsort(sorted(range(len(ranks)), key=ranks.__getitem__))[keys[at]]
    return positions[np.lexsort(keys[::-1])]


def _load(cache: Cache, key: str, version: str) -> Array | None:
    with suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
        if (data := cache.read(key)) and (saved := np.load(io.BytesIO(data)))["version"] == version:
            return saved["values"]  # type: ignore[no-any-return]
    return None
