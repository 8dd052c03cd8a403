"""Writes a run's stored rows to one NPZ or CSV file, a part at a time.

Every row is written. Those of a series whose warm-up was stated also say whether they are in it.
"""

import codecs
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from monitor_core.analysis.axes import Labelling, subscript
from monitor_core.analysis.current import CurrentRun
from monitor_core.names import as_cell, printable
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Leaf
from monitor_core.store.reader import Column, SeriesReader

_SLAB_BYTES = 8 * MIB
_SLAB_CELLS = 100_000
_LINE_END = b"\r\n"
_SLAB_STRINGS = 64
_CSV_COLUMNS = 16_384  # the most that spreadsheets take
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but a tab and a new line
_INDEX = ("attempt", "chain", "step", "wall_time")


@dataclass(frozen=True)
class _InWarmup(Column):
    steps: Column
    end: int

    def read(self, rows: slice | Array = slice(None), region: tuple[Any, ...] = ()) -> Array:
        return self.steps.read(rows) < self.end


def write(run: CurrentRun, series: Sequence[SeriesReader], path: Path, suffix: str) -> None:
    (_npz if suffix == ".npz" else partial(_csv, run))([_with_warmup(run, x) for x in series], path)


def _with_warmup(run: CurrentRun, series: SeriesReader) -> SeriesReader:
    if (end := run[series.folder].warmup_end()) is None:
        return series
    name, steps = "warmup", series.index["step"]
    while any(name in (column.name, column.leaf.path) for column in series.leaves):
        name += "_"
    leaf = Leaf(path=name, dtype="bool", shape=())
    flag = _InWarmup(steps.place, series.folder, name, leaf, series.rows, steps, end)
    return replace(series, leaves=(*series.leaves, flag))


def _npz(series: Sequence[SeriesReader], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for each in series:
            for column in (*each.index.values(), *each.leaves):
                dtype, shape = column.leaf.numpy_dtype, (each.rows, *column.leaf.shape)
                if column.leaf.is_string:  # objects would need pickle
                    dtype = np.dtype((str, max([1, *map(len, _strings(column))])))
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                with archive.open(
                    f"{each.folder}/{column.name}.npy", "w", force_zip64=True
                ) as file:
                    np.lib.format.write_array_header_1_0(file, header)
                    for rows in _slabs(each.rows, _SLAB_BYTES // max(column.leaf.nbytes, 1)):
                        file.write(column.read(rows).astype(dtype, copy=False).tobytes())


def _csv(run: CurrentRun, series: Sequence[SeriesReader], path: Path) -> None:
    for each in series:
        if (width := sum(_width(column.leaf) for column in each.leaves)) > _CSV_COLUMNS:
            raise ValueError(
                f"A row of {each.name!r} has {width:,} values, and a CSV may have {_CSV_COLUMNS:,} "
                "columns. Export to .npz, or choose other series with --series."
            )
    headings = [_headings(each, run[each.folder].labels) for each in series]
    places = {text: n for n, text in enumerate(dict.fromkeys(t for own in headings for t in own))}
    # With the byte order mark, spreadsheets read the names as UTF-8.
    texts = (column for each in series for column in each.leaves if _is_text(column.leaf))
    names = *places, *(each.name for each in series)
    plain = all(map(str.isascii, itertools.chain(names, *map(_strings, texts))))
    with path.open("wb") as file:
        file.write(b"" if plain else codecs.BOM_UTF8)
        file.write(b",".join(map(_quoted, ["series", *(places or _INDEX)])) + _LINE_END)
        for each, own in zip(series, headings, strict=True):
            columns = (*(each.index[name] for name in _INDEX), *each.leaves)
            most = _SLAB_STRINGS if each.series.has_strings else _SLAB_CELLS // len(places)
            for rows in _slabs(each.rows, most):
                elements = (cells for column in columns for cells in _cells(column, rows))
                filled = dict(zip(own, elements, strict=True))
                table = [filled.get(text) or itertools.repeat(b"") for text in places]
                name = itertools.repeat(_quoted(printable(each.name)))
                file.write(_LINE_END.join(map(b",".join, zip(name, *table, strict=False))))
                file.write(_LINE_END)


def _headings(series: SeriesReader, labels: Labelling) -> list[str]:
    headings, taken = list(_INDEX), {"series", *_INDEX}
    for at, column in enumerate(series.leaves):
        leaf, axes = column.leaf, labels.leaves.get(at, ())
        for element in range(_width(leaf)):
            place = "" if leaf.kind else subscript(element, leaf.shape, axes)
            text = printable((leaf.path or "value") + place)
            while text in taken:
                text += "_"
            taken.add(text)
            headings.append(text)
    return headings


def _cells(column: Column, rows: slice) -> list[list[bytes]]:
    """For each of its elements, a cell for each row."""
    count = rows.stop - rows.start
    if _is_text(leaf := column.leaf):
        texts = (_CONTROLS.sub(lambda c: printable(c[0]), text) for text in column.read(rows))
        return [list(map(_quoted, texts))]
    if leaf.kind:
        return [[f"{leaf.kind}; export to .npz for it".encode()] * count]
    cells = _numbers(column.read(rows).reshape(count, leaf.size).T.ravel())
    return [cells[at * count : (at + 1) * count] for at in range(leaf.size)]


def _numbers(values: Array) -> list[bytes]:
    """The shortest text that reads back as the same value. orjson is ten times as fast as NumPy."""
    if values.dtype.kind in "bc" or values.dtype == np.float16:
        return list(values.astype(bytes).tolist())
    cells = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
    for at in np.flatnonzero(~np.isfinite(values)).tolist():  # JSON has null for those
        cells[at] = str(values[at]).encode()
    return cells


def _quoted(text: str) -> bytes:
    """The csv module would look for quotes in every number too, which takes most of the time."""
    cell = as_cell(text).encode()
    return b'"%s"' % cell.replace(b'"', b'""') if re.search(rb'[",\r\n]', cell) else cell


def _is_text(leaf: Leaf) -> bool:
    return leaf.kind in ("text", "table")


def _width(leaf: Leaf) -> int:
    """In a CSV file. A picture is only named there, so that it keeps no other row out."""
    return 1 if leaf.kind else leaf.size


def _strings(column: Column) -> Iterator[str]:
    return (text for rows in _slabs(column.rows, _SLAB_STRINGS) for text in column.read(rows))


def _slabs(rows: int, most: int) -> Iterator[slice]:
    size = max(most, 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))
