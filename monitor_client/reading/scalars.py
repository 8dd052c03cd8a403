"""A run's scalars in brief, for a terminal or a notebook: the last value, and a sample."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor_core.analysis import finish
from monitor_core.analysis.current import CurrentSeries, count_chains, step_means
from monitor_core.analysis.rows import RowIndex, look_up
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF, STEP
from monitor_core.protocol.records import Array

_SAMPLED_ROWS = 4096
_ROWS_OF_A_CHAIN = 64


@dataclass(frozen=True)
class Scalar:
    name: str
    last: int | float
    """Of several chains, the mean of theirs."""
    step: int
    chains: int
    steps: Array
    values: Array
    """With ``steps``, the current rows. Of a long series, evenly spaced ones and the last."""

    def means(self, most: int) -> Array:
        """In each of up to ``most`` stretches of steps."""
        steps, ranks = np.unique(self.steps, return_inverse=True)
        bins = ranks * min(most, len(steps)) // len(steps)
        with np.errstate(all="ignore"):
            return np.bincount(bins, self.values / np.bincount(bins)[bins])


class Scalars:
    """Sums up a run's scalar leaves as the run grows. It reads each row's index once."""

    def __init__(self) -> None:
        self._timelines: dict[str, Timeline] = {}

    def read(self, leaves: list[tuple[str, CurrentSeries, int]]) -> Iterator[Scalar]:
        for name, series, at in leaves:
            most = max(_SAMPLED_ROWS, _ROWS_OF_A_CHAIN * count_chains(series.chains))
            timeline = self._timelines.setdefault(series.folder, Timeline(most=most))
            finish(timeline.scan_all(series.rows, series.cuts, series.repeats))
            sample, values = _by_step(series, at, timeline.index)
            ends, lasts = _by_step(series, at, _ends(series, timeline))
            if series.layout.leaves[at].dtype.startswith("complex"):
                name = f"Re {name}"
            yield Scalar(
                name=name,
                last=lasts[0].item() if len(lasts) == 1 else float(lasts.mean(dtype=float)),
                step=int(ends.step.max()),
                chains=len(lasts),
                steps=np.append(sample.step, ends.step),
                values=np.append(values, lasts).astype(float),
            )


def _by_step(series: CurrentSeries, leaf: int, index: RowIndex) -> tuple[RowIndex, Array]:
    values = series.rows.take(FIRST_LEAF + leaf, index.row).ravel().real
    return step_means(index, values) if series.repeats else (index, values)


def _ends(series: CurrentSeries, timeline: Timeline) -> RowIndex:
    """The rows of each chain's highest step."""
    tracks = series.tracks
    tracks = tracks.only(np.append(tracks.chain[1:] != tracks.chain[:-1], True))
    # A chain that a later attempt lacks has lost its end, and is no longer going.
    tracks = tracks.only(~series.cuts.replace(tracks.chain, tracks.attempt, tracks.last_step))
    if not len(tracks.chain):  # a sibling has taken over from some step on
        return timeline.index.only(slice(-1, None))
    if timeline.thinned:
        if (
            not series.repeats
            and (series.rows.take(STEP, tracks.end_row) == tracks.last_step).all()
        ):
            return RowIndex(tracks.chain, tracks.attempt, tracks.last_step, tracks.end_row)
        timeline = Timeline(since=int(tracks.last_step.min()))
        finish(timeline.scan_all(series.rows, series.cuts, series.repeats))
    places, going = look_up(tracks.chain, timeline.index.chain)
    return timeline.index.only(going & (timeline.index.step == tracks.last_step[places]))
