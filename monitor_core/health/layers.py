"""Reads the statistics that ``probe`` records, and makes checks of plain functions over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import RowIndex
from monitor_core.health import aims
from monitor_core.health.aims import Judgement
from monitor_core.health.examination import Check, Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array, Layer

RECENT_ROWS = 5
_FEWEST_ROWS = 3
"""A layer that starts at zero on purpose leaves others idle for a step or two."""
_HISTORY_ROWS = 4096


@dataclass(frozen=True)
class Probed:
    """One chain of one probed step."""

    series: CurrentSeries
    layers: tuple[Layer, ...]
    chain: int
    index: RowIndex

    def recent(self, statistic: str) -> Array:
        """By row and layer. The first step is left out, unless there is no other."""
        return self._read(statistic, self.index.row[len(self.index.row) > 1 :][-RECENT_ROWS:])

    def flags(self, field: str) -> Array:
        """That of each layer."""
        return np.array([getattr(layer, field) for layer in self.layers])

    def since(self, statistic: str, layer: int, holds: Callable[[Array], Array]) -> int:
        """The step from which something has held of a layer's statistic, in every row."""
        index = self.index.only(slice(None, None, len(self.index.row) // _HISTORY_ROWS + 1))
        failing = np.flatnonzero(~holds(self._read(statistic, index.row)[:, layer]))
        return int(index.step[min(failing.max(initial=-1) + 1, len(index.step) - 1)])

    def name(self, layer: int) -> str:
        """Such as ``params/layer01/w (train.py:31)``."""
        own = self.layers[layer]
        return f"{own.name} ({PurePath(own.file).name}:{own.line})" if own.file else own.name

    def finding(self, statistic: str, layer: int, step: int, text: str, **fields: str) -> Finding:
        chains, own = self.series.chains, self.layers[layer]
        if chains[0][0] < chains[-1][1]:
            text = f"{self.series.chain_name(self.chain)}: {text}"
        where = {"leaf": self._leaf(statistic), "element": layer, "chain": self.chain, "step": step}
        about = {"series": self.series.name, "leaf": statistic, "file": own.file, "line": own.line}
        evidence = Evidence(folder=self.series.folder, **where)
        shown = {"text": text, "evidence": evidence, "shown_in": "layers"}
        return Finding.model_validate(about | shown | fields)

    def _leaf(self, statistic: str) -> int:
        return [leaf.path for leaf in self.series.layout.leaves].index(statistic)

    def _read(self, statistic: str, rows: Array) -> Array:
        return self.series.rows.take(FIRST_LEAF + self._leaf(statistic), rows).astype(float)


def read(run: RunView) -> Iterator[Probed]:
    for series in run.series():
        layers = series.description.layers
        if layers and all(leaf.shape == (len(layers),) for leaf in series.layout.leaves):
            chains, starts = np.unique(series.index.chain, return_index=True)
            for chain, start, stop in zip(chains, starts, [*starts[1:], None], strict=True):
                yield Probed(series, layers, int(chain), series.index.only(slice(start, stop)))


class Fate(NamedTuple):
    """How a chain's aim has fared. The worse, the less it takes for a layer to be the cause."""

    aim: Judgement | None = None
    has_failed: bool = False
    """Or has ended with too little gain to tell."""
    has_stalled: bool = False
    """Also if all its gain came in its first steps, as when only the mean is learnt."""

    @classmethod
    def of(cls, aim: Judgement | None, live: bool) -> "Fate":
        if aim is None:
            return cls()
        has_failed = aim.has_failed or aim.has_relapsed or (aim.outcome == "unclear" and not live)
        trend = aim.by.trend
        return cls(aim, has_failed, has_failed or (trend.at_once and trend.is_settled and not live))


Judge = Callable[[Probed, Fate], Finding | None]


def for_each_chain(judge: Judge) -> Check:
    """The gravest chain's finding stands for all."""
    return partial(_check, judge)


def _check(judge: Judge, run: RunView, memo: Memo) -> Reports:
    found: dict[str, list[tuple[int, Finding]]] = {}
    judged = None
    for probed in read(run):
        if judged is None:
            judged = yield from aims.judge(run, memo)
        is_ripe = len(probed.index.row) >= _FEWEST_ROWS or not run.live
        if is_ripe and (finding := judge(probed, Fate.of(judged.get(probed.chain), run.live))):
            found.setdefault(probed.series.name, []).append((probed.chain, finding))
        yield None
    yield Report(findings=[_for_all(each) for each in found.values()])


def _for_all(found: list[tuple[int, Finding]]) -> Finding:
    first = min((finding for _, finding in found), key=lambda each: each.severity != "problem")
    others = len(found) - 1
    more = f" So it is in {others:,} other chain{'s' * (others > 1)}." if others else ""
    return first.model_copy(update={"text": first.text + more, "chains": [c for c, _ in found]})
