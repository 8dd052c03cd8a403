"""Sums up a run's scalar leaves: the last value of each, and its course."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor_client.analysis import finish
from monitor_client.analysis.current import CurrentSeries, count_chains
from monitor_client.analysis.timeline import Timeline
from monitor_client.protocol.layout import FIRST_LEAF, STEP
from monitor_client.protocol.records import Array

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


class Scalars:
    """For one run, asked of ever later moments. It reads each row's index once."""

    def __init__(self) -> None:
        self._timelines: dict[str, Timeline] = {}

    def read(self, leaves: list[tuple[str, CurrentSeries, int]]) -> Iterator[Scalar]:
        for name, series, at in leaves:
            most = max(_SAMPLED_ROWS, _ROWS_OF_A_CHAIN * count_chains(series.chains))
            timeline = self._timelines.setdefault(series.folder, Timeline(most=most))
            finish(timeline.scan_all(series.rows, series.cuts))
            sample, (last_rows, last_steps) = timeline.index, _ends(series, timeline)
            values = series.rows.take(FIRST_LEAF + at, np.append(sample.row, last_rows)).ravel()
            if np.iscomplexobj(values):
                name, values = f"Re {name}", values.real
            lasts = values[len(sample.row) :]
            yield Scalar(
                name=name,
                last=lasts[0].item() if len(lasts) == 1 else float(lasts.mean(dtype=float)),
                step=int(last_steps.max()),
                chains=len(lasts),
                steps=np.append(sample.step, last_steps),
                values=values.astype(float),
            )


def _ends(series: CurrentSeries, timeline: Timeline) -> tuple[Array, Array]:
    """The row that each chain recorded last, and its step."""
    tracks = series.tracks
    tracks = tracks.only(np.append(tracks.chain[1:] != tracks.chain[:-1], True))
    # A chain that a later attempt lacks has lost its end, and is no longer going.
    tracks = tracks.only(~series.cuts.replace(tracks.chain, tracks.attempt, tracks.last_step))
    if not len(tracks.chain):  # a sibling has taken over from some step on
        return timeline.index.row[-1:], timeline.index.step[-1:]
    return tracks.end_row, series.rows.take(STEP, tracks.end_row)
