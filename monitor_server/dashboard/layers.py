"""The Layers tab: a few statistics of each layer of a model, against the step.

They are those that ``probe`` recorded, or are worked out from trees of weights, gradients and
updates, such as Optax's ``monitor`` records whole or as summaries.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from monitor_core.analysis import Work, axes
from monitor_core.analysis.current import CurrentRun, CurrentSeries
from monitor_core.analysis.rows import RowIndex, batch_rows, look_up
from monitor_core.analysis.timeline import Timeline
from monitor_core.analysis.values import ranked
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Series
from monitor_server.dashboard.charts.views import Figure, Position, SubjectError, Whole

_TREES = {"params": "weight", "grads": "grad", "updates": "update"}
_NORM, _COUNTS = "/norm", ("/histogram", "/nonfinite")
_FIRST = re.compile(r"(^|/)\w*(embed|wte|wpe|stem|input)", re.I)
_LAST = re.compile(r"^(params/)?\w*(head|logits|unembed|output|final|ln_f)", re.I)

_CELLS = 16_384
_FEWEST_STEPS, _MOST_STEPS = 16, 512
_MOST_BYTES = 256 * MIB


class LayersRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: str
    chain: Whole = 0
    start: Position | None = None
    end: Position | None = None


class LayerRow(BaseModel):
    name: str
    shape: tuple[int, ...] | None = Field(description="A summary does not tell it.")
    size: int | None
    kind: str | None = None
    file: str | None = None
    line: int | None = None
    trained: bool = True
    leaf: int = Field(description="With element, where its own chart is.")
    element: int | None = None


class LayerStatistic(BaseModel):
    name: str
    leaf: int | None = Field(default=None, description="In a probe's series.")
    steps: list[int]
    values: list[list[Figure]] = Field(description="By step, and then by layer.")


class Layers(BaseModel):
    order: Literal["data flow", "names"]
    rows: list[LayerRow]
    statistics: list[LayerStatistic]
    thinned: bool = Field(description="Whether they are of evenly spaced steps only.")


def serves(series: CurrentSeries) -> bool:
    """Whether the tab shows this series."""
    if series.superseded or series.role:
        return False
    is_a_tree = series.name.rpartition("/")[2] in _TREES
    return bool(series.description.layers) or (is_a_tree and len(_weights(series.layout)) > 1)


def models(run: CurrentRun) -> list[str]:
    """A folder for each model: a probe's, or the first of some trees that belong together."""
    named = (name for name in run.names if name.rpartition("/")[2] in _TREES)
    probed = (name for name, each in run.described.items() if each.layers)
    found = [own for name in (*probed, *named) if (own := run.latest(name)) and serves(own)]
    firsts = (
        each if each.description.layers else next(iter(_trees(each).values())) for each in found
    )
    return list(dict.fromkeys(each.folder for each in firsts))


def summarise(series: CurrentSeries, asked: LayersRequest) -> Work[Layers]:
    if not serves(series):
        raise SubjectError("This series has no layers. Wrap the training step in mc.probe.")
    return (yield from (_of_probe if series.description.layers else _of_trees)(series, asked))


def _of_probe(series: CurrentSeries, asked: LayersRequest) -> Work[Layers]:
    layers = series.description.layers or ()
    index, thinned = yield from _some_rows(series, asked, len(layers))
    statistics = [
        _statistic(leaf.path, index.step, series.rows.take(FIRST_LEAF + at, index.row), at)
        for at, leaf in enumerate(series.layout.leaves)
        if leaf.shape == (len(layers),)
    ]
    shown = [leaf.path for leaf in series.layout.leaves]
    leaf = shown.index("grad_rms") if "grad_rms" in shown else 0
    rows = [
        LayerRow(**dict(layer), size=int(np.prod(layer.shape)), leaf=leaf, element=at)
        for at, layer in enumerate(layers)
    ]
    return Layers(order="data flow", rows=rows, statistics=statistics, thinned=thinned)


class _Weight(NamedTuple):
    leaf: int
    """That of its values or, in a summary, of their norm."""
    is_whole: bool
    counts: tuple[int, ...] = ()
    """The leaves whose sum is its size."""


def _weights(layout: Series) -> dict[str, _Weight]:
    """By path. Their order in a tree is alphabetical, so it is guessed from their names."""
    places = {path: at for at, path in enumerate(axes.shown_paths(layout))}
    found = {
        stem: _Weight(at, False, tuple(places[stem + x] for x in _COUNTS if stem + x in places))
        for path, at in places.items()
        if (stem := path.removesuffix(_NORM)) != path and not layout.leaves[at].shape
    }
    found = found or {
        path: _Weight(at, True)
        for path, at in places.items()
        if layout.leaves[at].dtype.startswith(("float", "complex")) and layout.leaves[at].size > 1
    }

    def place(path: str) -> tuple[int, object]:
        return 2 if _LAST.search(path) else 0 if _FIRST.search(path) else 1, ranked(path)

    return {path: found[path] for path in sorted(found, key=place)}


def _trees(series: CurrentSeries) -> dict[str, CurrentSeries]:
    """Those of the same model, by what they hold."""
    paths = _weights(series.layout).keys()
    beside = {word: series.beside(stem) for stem, word in _TREES.items()}
    return {
        word: own for word, own in beside.items() if own and _weights(own.layout).keys() == paths
    }


def _of_trees(series: CurrentSeries, asked: LayersRequest) -> Work[Layers]:
    weights, leaves, rows = _weights(series.layout), series.layout.leaves, []
    for path, (leaf, is_whole, counts) in weights.items():
        firsts = (series.rows.between(FIRST_LEAF + at, 0, 1) for at in counts)
        size = leaves[leaf].size if is_whole else sum(int(each.sum()) for each in firsts)
        shape = leaves[leaf].shape if is_whole else None
        rows.append(LayerRow(name=path, shape=shape, size=size or None, leaf=leaf))
    sizes = np.array([row.size or 1 for row in rows])
    measure = "rms" if all(row.size for row in rows) else "norm"
    found: dict[str, tuple[Array, Array]] = {}
    thinned = False
    for word, tree in _trees(series).items():
        index, some = yield from _some_rows(tree, asked, len(rows))
        norms, thinned = np.empty((len(index.row), len(rows))), thinned or some
        for at, weight in enumerate(_weights(tree.layout).values()):
            norms[:, at] = _norms(tree, weight.leaf, index.row)
            yield
        found[word] = index.step, norms / np.sqrt(sizes) if measure == "rms" else norms
    statistics = [_statistic(f"{word}_{measure}", *each) for word, each in found.items()]
    if {"weight", "update"} <= found.keys() and len(found["weight"][0]):
        (known, before), (steps, change) = found["weight"], found["update"]
        places, present = look_up(known, steps)
        # Weights that begin at 0, as biases do, are all update.
        ratios = change / np.where(
            before[places] == 0, np.where(change == 0, 1, change), before[places]
        )
        statistics[-1] = _statistic("update_ratio", steps[present], ratios[present])
    return Layers(order="names", rows=rows, statistics=statistics, thinned=thinned)


def _norms(series: CurrentSeries, leaf: int, rows: Array) -> Array:
    length, found = batch_rows(series.layout.leaves[leaf]), np.empty(len(rows))
    for start in range(0, len(rows), length):
        batch = np.abs(series.rows.take(FIRST_LEAF + leaf, rows[start : start + length]))
        with np.errstate(all="ignore"):
            squares = np.square(batch.reshape(len(batch), -1), dtype=float)
        found[start : start + length] = np.sqrt(squares.sum(1))
    return found


def _some_rows(
    series: CurrentSeries, asked: LayersRequest, layers: int
) -> Work[tuple[RowIndex, bool]]:
    """Evenly spaced ones and the last, and whether that leaves any out."""
    timeline = Timeline(asked.chain)
    yield from timeline.scan_all(series.rows, series.cuts)
    index = timeline.index
    if asked.start is not None and asked.end is not None:
        index = index.only((asked.start <= index.step) & (index.step <= asked.end))
    nbytes = sum(leaf.nbytes for leaf in series.layout.leaves)
    most = max(min(_CELLS // layers, _MOST_STEPS, _MOST_BYTES // nbytes), _FEWEST_STEPS)
    if (count := len(index.row)) <= most:
        return index, False
    stride = 1 << ((count - 1) // most).bit_length()  # so that the columns of a live run stay
    return index.only(np.union1d(np.arange(0, count, stride), count - 1)), True


def _statistic(name: str, steps: Array, values: Array, leaf: int | None = None) -> LayerStatistic:
    return LayerStatistic(name=name, leaf=leaf, steps=steps.tolist(), values=values.tolist())
