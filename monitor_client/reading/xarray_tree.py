"""``open_run`` gives a run as an xarray tree, whose values are read when they are used."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from monitor_client.reading import sources
from monitor_client.reading.netcdf import RunTree
from monitor_core import extras
from monitor_core.analysis.axes import LabelledAxis, Labelling
from monitor_core.analysis.current import current_rows
from monitor_core.analysis.rows import RowIndex, look_up
from monitor_core.protocol.records import Array
from monitor_core.protocol.system import System
from monitor_core.store.reader import Column, RunReader, SeriesReader

with extras.needed("xarray"):
    import xarray as xr
    from xarray.backends import BackendArray
    from xarray.core import indexing

_Order = Literal["F", "C"]
"""As in NumPy: the chains take turns at each step, or one chain follows another."""
_ORDERS: tuple[_Order, ...] = get_args(_Order)
_MISSING = -1
_BLANKS = {"f": np.nan, "c": np.nan, "O": ""}
_CELLS_FOR_A_ROW = 4  # an emptier table is not built


def open_run(source: object, *, raw: bool = False, system: bool = False) -> xr.DataTree:
    """Opens a run as an xarray tree, with a node for each series. Values are read on use.

    It has the current rows: a loop that is resumed or starts over replaces the earlier rows from
    its first step on. The node of an earlier fit with other shapes has the attribute
    ``superseded``. A live run shows the rows that were in Zarr when it was opened.

    Dimensions are ``(chain, step, ...)``. If one compiled call recorded several rows at a step, as
    in a ``scan`` over layers, a dimension ``repeat`` follows ``step``. A leaf's own dimensions have
    the names and labels given to ``describe``, or by the model.

    The coordinate ``mask`` is false where a chain has no row for a step. Values there are NaN,
    empty strings, or zero. Each setting given to ``run(chains=)`` is a coordinate along ``chain``.

    >>> import monitor_client as mc
    >>> with mc.run() as run:
    ...     losses = [mc.snapshot("loss", 1 / n, step=n) for n in (1, 2, 4)]
    >>> mc.open_run(run.url)["loss"]["value"].sel(chain=0).values.tolist()
    [1.0, 0.5, 0.25]

    Args:
        source: A ``Run``, its folder, its URL, or ``s3://bucket/prefix/<id>``.
        raw: Gives every row as it is stored, along the dimension ``row``.
        system: Also gives [step time, memory and compilations](layers.md#what-every-run-keeps).
    """
    run = RunReader(sources.locate(source))
    nodes = {folder: (_raw if raw else _current)(run, folder) for folder in run.series}
    if system:
        own = _system(run.record.commit.system or System())
        nodes |= {unused(name, nodes): node for name, node in own.items()}
    return RunTree.from_dict({"/": xr.Dataset(attrs=run.attributes), **nodes})


def _system(system: System) -> dict[str, xr.Dataset]:
    def table(rows: Sequence[Any], **fields: tuple[str, type]) -> xr.Dataset:
        def column(field: str, dtype: type) -> tuple[str, Array]:
            return "row", np.array([getattr(each, field) for each in rows], dtype)

        coords = {name: column(name, float) for name in ("step", "wall_time")}
        return xr.Dataset({name: column(*field) for name, field in fields.items()}, coords)

    return {
        "system.step_time": table(
            [each for each in system.samples if each.step_seconds is not None],
            seconds=("step_seconds", float),
        ),
        "system.memory": table(
            system.samples, host_bytes=("host_bytes", int), device_bytes=("device_bytes", float)
        ),
        "system.compilations": table(
            system.compilations,
            function=("function", object),
            seconds=("seconds", float),
            changed=("changed", object),
        ),
    }


def _current(run: RunReader, folder: str) -> xr.Dataset:
    series = run.current[folder]
    index, uncut = run.series[folder].index, None
    chain, step = index["chain"].read(), index["step"].read()
    if series.is_cut:
        uncut = np.flatnonzero(~series.cuts.replace(chain, index["attempt"].read(), step))
        chain, step = chain[uncut], step[uncut]
    for order in _ORDERS:  # uncut rows that fill a table are all current, and need no sorting
        if ticks := _full_table(chain, step, order):
            shape = len(ticks["chain"]), len(ticks["step"])
            rows = _Grid(shape, order) if uncut is None else uncut.reshape(shape, order=order)
            return _dataset(run, folder, ticks, rows)
    every = series.rows.index(0, series.rows.count)
    return arranged(run, folder, current_rows(every, series.cuts, series.repeats))


def _full_table(chain: Array, step: Array, order: _Order) -> dict[str, Array] | None:
    """The rising chains and steps, if the rows have one for each pair, in this order."""
    slow, fast = (chain, step) if order == "C" else (step, chain)
    width = int(np.searchsorted(slow, slow[0], side="right")) if len(slow) else 0
    if not width or len(slow) % width:
        return None
    outer, inner = np.ascontiguousarray(slow[::width]), fast[:width].copy()
    is_full = (
        (outer[1:] > outer[:-1]).all()
        and (inner[1:] > inner[:-1]).all()
        and (fast.reshape(-1, width)[1:] == inner).all()
        and (slow.reshape(-1, width)[:, 1:] == outer[:, np.newaxis]).all()
    )
    chains, steps = (outer, inner) if order == "C" else (inner, outer)
    return {"chain": chains, "step": steps} if is_full else None


def arranged(run: RunReader, folder: str, index: RowIndex | None = None) -> xr.Dataset:
    """Current rows of a series as a table of chains and steps. By default, each step's last."""
    series = run.series[folder]
    index = run.current[folder].index if index is None else index
    if full := _full_table(index.chain, index.step, "C"):
        return _dataset(run, folder, full, index.row.reshape(len(full["chain"]), -1))
    chains, chain_at = _ranks(index.chain)
    steps, step_at = _ranks(index.step)
    names = {column.name for column in series.leaves}
    ticks, places = {"chain": chains, "step": steps}, [chain_at, step_at]
    if len(starts := index.step_starts()) < len(index.row):
        counts = np.diff(starts, append=len(index.row))
        ticks[unused("repeat", names)] = np.arange(counts.max())
        places.append(np.arange(len(index.row)) - np.repeat(starts, counts))
    shape = tuple(map(len, ticks.values()))
    if math.prod(shape) > _CELLS_FOR_A_ROW * len(index.row):
        return _dataset(run, folder, ticks, _SparseTable(shape, places, index.row))
    rows = np.full(shape, _MISSING)
    rows[tuple(places)] = index.row
    return _dataset(run, folder, ticks, rows)


def _ranks(values: Array) -> tuple[Array, Array]:
    """As ``np.unique`` with its inverse, but quick for values that come in long rising runs."""
    rising = np.sort(values, kind="stable")
    distinct = rising[np.append(True, rising[1:] != rising[:-1])[: len(rising)]]
    return distinct, np.searchsorted(distinct, values)


def _dataset(run: RunReader, folder: str, ticks: dict[str, Array], rows: "_Table") -> xr.Dataset:
    series, current, axes = run.series[folder], run.current[folder], tuple(ticks)
    if isinstance(rows, _SparseTable):
        mask: Any = indexing.LazilyIndexedArray(_Mask(rows))
    else:
        mask = np.ones(rows.shape, bool) if isinstance(rows, _Grid) else rows != _MISSING
    leaves, labels = _leaves(series, current.labels, axes, rows)
    taken = {
        *leaves,
        *labels,
        *ticks,
        *series.index,
        "mask",
        *(str(d) for x in leaves.values() for d in x.dims),
    }
    for name, own in current.lanes.settings.items() if current.lanes else ():
        labels[unused(name.replace("/", "."), taken)] = "chain", np.asarray(own)[ticks["chain"]]
    coords = {
        **labels,
        **ticks,
        unused("mask", leaves): (axes, mask),
        **{name: (axes, _lazy(series.index[name], rows)) for name in ("attempt", "wall_time")},
    }
    # A number, since netCDF has no booleans among its attributes.
    superseded = {"superseded": 1} if current.superseded else {}
    return xr.Dataset(leaves, coords, {"name": series.name, **superseded})


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


class Dimensions:
    """Names the dimensions of one dataset as its labels do, as far as xarray allows that."""

    def __init__(self, taken: Container[str]) -> None:
        self.coords: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        self._taken = taken
        self._meanings: dict[str, object] = {}

    def of(self, variable: str, shape: Sequence[int], axes: Sequence[LabelledAxis]) -> list[str]:
        own: list[str] = []
        for at, (size, (dimension, labels)) in enumerate(zip(shape, axes, strict=True)):
            name = dimension.replace("/", ".") if dimension else f"{variable}_dim_{at}"
            meaning = dimension or name, size
            while (
                name in self._taken
                or name in own
                or self._meanings.setdefault(name, meaning) != meaning
            ):
                name += "_"
            own.append(name)
            self.sizes[name] = size
            if labels is not None and name not in self.coords:
                self.coords[name] = np.asarray(labels)
        return own


def _raw(run: RunReader, folder: str) -> xr.Dataset:
    series = run.series[folder]
    coords = {name: ("row", _lazy(column, None)) for name, column in series.index.items()}
    leaves, labels = _leaves(series, run.current[folder].labels, ("row",), None)
    return xr.Dataset(leaves, coords | labels, {"name": series.name})


def _leaves(
    series: SeriesReader,
    labels: Labelling,
    axes: tuple[str, ...],
    rows: "_Table | None",
) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
    """The variables, and the labels of their dimensions."""
    names, leaves = {column.name for column in series.leaves}, {}
    dimensions = Dimensions({*names, *series.index, "row", *axes, unused("mask", names)})
    for at, column in enumerate(series.leaves):
        leaf = column.leaf
        own = dimensions.of(column.name, leaf.shape, labels.axes(at))
        attributes = {"path": leaf.path} | ({"dtype": leaf.original} if leaf.original else {})
        attributes |= {"kind": leaf.kind} if leaf.kind else {}
        leaves[column.name] = xr.Variable((*axes, *own), _lazy(column, rows), attributes)
    return leaves, dimensions.coords


def _lazy(column: Column, rows: "_Table | None") -> Any:
    return indexing.LazilyIndexedArray(_Values(column, rows))


class _Values(BackendArray):
    """A column, laid out by a table of its rows if there is one."""

    def __init__(self, column: Column, rows: "_Table | None") -> None:
        self.shape = (*((column.rows,) if rows is None else rows.shape), *column.leaf.shape)
        self.dtype = column.leaf.numpy_dtype
        self._column, self._rows = column, rows

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        column, table = self._column, self._rows
        if table is None and isinstance(key[0], slice):
            return column.read(key[0], key[1:])
        if isinstance(table, _Grid) and (found := table.read(column, key)) is not None:
            return found
        rank = len(self.shape) - len(column.leaf.shape)
        if isinstance(table, np.ndarray) and all(type(each) is slice for each in key[:rank]):
            rows = table[key[:rank]]
        else:
            picks = _picks(key[:rank], self.shape[:rank])
            rows = picks[0] if table is None else table[np.ix_(*map(np.ravel, picks))]
            rows = rows.reshape([size for pick in picks for size in pick.shape])
        region = key[rank:]
        within = (size for pick in _picks(region, column.leaf.shape) for size in pick.shape)
        shape, rows = (*rows.shape, *within), rows.ravel()
        if (present := rows != _MISSING).all():
            return column.read(rows, region).reshape(shape)
        values = np.full(shape, _BLANKS.get(self.dtype.kind, 0), self.dtype)
        if values.size and present.any():
            found = column.read(rows[present], region)
            values.reshape(len(rows), -1)[present] = found.reshape(len(found), -1)
        return values


@dataclass(frozen=True)
class _Grid:
    """The row at each chain and step, for rows that fill the table in this order."""

    shape: tuple[int, int]
    order: _Order

    def __getitem__(self, where: tuple[Any, ...]) -> Any:
        return np.ravel_multi_index(where, self.shape, order=self.order)

    def read(self, column: Column, key: tuple[Any, ...]) -> Array | None:
        """None unless the rows that ``key`` picks lie side by side."""
        if not (isinstance(key[0], slice) and isinstance(key[1], slice)):
            return None
        slow, fast = (0, 1) if self.order == "C" else (1, 0)
        width = self.shape[fast]
        lines = range(self.shape[slow])[key[slow]]
        if lines.step != 1 or range(width)[key[fast]] != range(width):
            return None
        found = column.read(slice(lines.start * width, lines.stop * width), key[2:])
        return found.reshape(len(lines), width, *found.shape[1:]).swapaxes(0, slow)


class _SparseTable:
    """The row at each chain and step. Chains with steps of their own leave most cells empty."""

    def __init__(self, shape: tuple[int, ...], places: list[Array], rows: Array) -> None:
        self.shape = shape
        cells = np.ravel_multi_index(places, shape)
        order = np.argsort(cells)
        self._cells, self._rows = cells[order], rows[order]

    def __getitem__(self, where: tuple[Array, ...]) -> Array:
        places, present = look_up(self._cells, np.ravel_multi_index(where, self.shape))
        return np.where(present, self._rows[places], _MISSING)


_Table = Array | _Grid | _SparseTable


class _Mask(BackendArray):
    def __init__(self, table: _SparseTable) -> None:
        self.shape, self.dtype, self._table = table.shape, np.dtype(bool), table

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        picks = _picks(key, self.shape)
        present: Array = self._table[np.ix_(*map(np.ravel, picks))] != _MISSING
        return present.reshape([size for pick in picks for size in pick.shape])


def _picks(key: tuple[Any, ...], shape: tuple[int, ...]) -> list[Array]:
    return [
        np.arange(*part.indices(size)) if isinstance(part, slice) else np.asarray(part)
        for part, size in zip(key, shape, strict=True)
    ]
