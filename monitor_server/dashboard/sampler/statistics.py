"""What a sampler says about its own transitions: their divergences and energies."""

from typing import NamedTuple

import numpy as np

from monitor_client.protocol.layout import FIRST_LEAF
from monitor_client.protocol.records import Array
from monitor_server.dashboard.sampler.draws import Source
from monitor_server.dashboard.views import values
from monitor_server.dashboard.views.timeline import Standing, Timeline

_MOST_ROWS = 4_000_000
_DIVERGING = ("diverging", "is_divergent")


class Statistic(NamedTuple):
    folder: str
    leaf: int
    rows: Standing
    values: Array
    thinned: bool


def divergences(source: Source, warmup: int | None) -> Statistic | None:
    return _read(source, _DIVERGING, warmup)


def energies(source: Source, warmup: int | None) -> Statistic | None:
    return _read(source, ("energy",), warmup)


def _read(source: Source, paths: tuple[str, ...], warmup: int | None) -> Statistic | None:
    """Of every chain in full, however ragged they are."""
    if source.statistics is None:
        return None
    folder, rows = source.statistics
    leaves = enumerate(rows.stored.series.leaves)
    leaf = next((at for at, leaf in leaves if leaf.path in paths and leaf.size == 1), None)
    if leaf is None:
        return None
    timeline = Timeline(since=warmup, most=_MOST_ROWS)
    rising, places = np.unique(timeline.scan_all(rows).row, return_inverse=True)
    found = values.real(values.take(rows, FIRST_LEAF + leaf, rising)).ravel()[places]
    return Statistic(folder, leaf, timeline.standing, found, timeline.thinned)
