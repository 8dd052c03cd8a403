"""Says why a sampler must take small steps: parameters that are collinear, or scales far apart.

It looks at the chains' jumps and not at their places. A chain that crawls is a random walk, whose
places seem correlated by chance, but its jumps are nearly independent, and follow the density.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.estimates import FEWEST_DRAWS
from monitor_core.health.findings import Evidence
from monitor_core.health.parameters import listed, values
from monitor_core.protocol.records import Array

_RECENT_DRAWS = 256
_THIN = 0.01
"""The variance across a ridge, where each of its elements has 1."""
_EXACT = 1e-9
"""Thinner than this is a constraint, as of a simplex, and not a ridge."""
_JUMPS_OF_AN_ELEMENT = 3
_PART_OF_A_RIDGE = 0.3
_FAR_APART = 300
_NAMED = 4
_OTHERWISE = "Reparametrise, adapt a dense mass matrix, or raise the greatest depth."


class Obstacle(NamedTuple):
    text: str = ""
    advice: str = _OTHERWISE
    elements: Sequence[tuple[int, int]] = ()
    """Each as its leaf and its index there, the most telling first."""

    def evidence(self, folder: str) -> list[Evidence]:
        return [Evidence(folder=folder, leaf=leaf, element=at) for leaf, at in self.elements]


def recent(draws: Draws) -> Work[Array]:
    """The last draws of the first elements, with the axes chain, draw and element."""
    positions = np.arange(min(len(draws.elements), ELEMENTS))
    return values(draws.only(slice(None), slice(-_RECENT_DRAWS, None)), positions)


def obstacle(parts: Sequence[Draws]) -> Work[Obstacle]:
    """``parts`` are chains of one series, of any lengths."""
    paths: list[Array] = []
    for part in parts:
        if part.length >= FEWEST_DRAWS and len(part.elements):
            paths += list((yield from recent(part)))
    if not paths:
        return Obstacle()
    spreads = np.median([path.std(axis=0) for path in paths], axis=0)
    if not len(moving := np.flatnonzero(np.isfinite(spreads) & (spreads > 0))):
        return Obstacle()
    paths, spreads, draws = [path[:, moving] for path in paths], spreads[moving], parts[0]

    def name(at: int) -> str:
        return draws.name(int(moving[at]))

    def found(text: str, advice: str, *places: int) -> Obstacle:
        return Obstacle(text, advice, [draws.elements.locate(int(moving[at])) for at in places])

    jumps = _jumps(paths)
    # Where only a product is known, it is the logarithms that are collinear.
    ridge = _ridge(jumps) or _ridge(_jumps([np.log(np.abs(path)) for path in paths]))
    if ridge:
        names = listed([name(at) for at in sorted(ridge[:_NAMED])], len(ridge) - _NAMED)
        return found(
            f" {names} are almost collinear: the data tell only a combination of them.",
            "Drop or constrain one of them, centre the predictors, or adapt a dense mass matrix.",
            *ridge[:2],
        )
    narrow, wide = int(np.argmin(spreads)), int(np.argmax(spreads))
    if spreads[wide] > _FAR_APART * spreads[narrow]:
        return found(
            f" The scales are far apart: {name(narrow)} varies by {spreads[narrow]:.2g}, and "
            f"{name(wide)} by {spreads[wide]:.2g}.",
            "Rescale them, or their data, so that each varies by about 1.",
            *(narrow, wide),
        )
    slowest = int(np.argmin(jumps.std(axis=0) / spreads))
    return found(f" {name(slowest)} moves most slowly.", _OTHERWISE, slowest)


def _jumps(paths: list[Array]) -> Array:
    return np.concatenate([np.diff(path, axis=0) for path in paths])


def _ridge(jumps: Array) -> list[int]:
    """The elements of which some combination hardly varies, if there are any."""
    correlations = np.nan_to_num(np.atleast_2d(np.corrcoef(jumps.T)))
    across = np.where(1 - np.abs(correlations) > _EXACT, 1 - np.abs(correlations), 1)
    np.fill_diagonal(across, 1)
    most = len(jumps) // _JUMPS_OF_AN_ELEMENT
    variances, directions = np.linalg.eigh(correlations[:most, :most])
    if len(thin := np.flatnonzero((variances > _EXACT) & (variances < _THIN))):
        weights = np.abs(directions[:, thin[0]])
        order = np.argsort(-weights, kind="stable")
        return order[: max((weights > _PART_OF_A_RIDGE * weights.max()).sum(), 2)].tolist()  # type: ignore[no-any-return]
    if most > _JUMPS_OF_AN_ELEMENT and across.min() < _THIN:
        return [int(at) for at in np.unravel_index(np.argmin(across), across.shape)]
    return []
