"""Turns rows of a leaf into the real numbers that a chart draws, or into a file to download."""

import io
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib import format as npy

from monitor_core.analysis.rows import Rows, batch_rows
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts.views import Band, Part, SubjectError, Trace

_STRIP_ELEMENTS = 1 << 20
_PARTS: dict[Part, Callable[[Array], Array]] = {
    "real": np.real,
    "imaginary": np.imag,
    "modulus": np.abs,
    "phase": np.angle,
}


def real(values: Array, part: Part = "modulus") -> Array:
    """Complex values by their ``part``, and booleans as 0 and 1."""
    if np.iscomplexobj(values):
        with np.errstate(all="ignore"):
            return np.asarray(_PARTS[part](values))
    return values.view(np.uint8) if values.dtype == bool else values


def strips(values: Array) -> list[Array]:
    """Each row flattened, in pieces that are safe to copy: a row may be gigabytes long."""
    flat = values.reshape(len(values), -1)
    return [flat[:, at : at + _STRIP_ELEMENTS] for at in range(0, flat.shape[1], _STRIP_ELEMENTS)]


def finite_range(values: Array, part: Part) -> tuple[Array, Array]:
    """The least and the greatest finite value of each row, or NaN where it has none."""
    low = high = np.full(len(values), np.nan)
    for strip in strips(values):
        strip = real(strip, part)
        if not (finite := np.isfinite(strip)).all():
            strip = np.where(finite, strip, np.nan)
        low = np.fmin(low, np.fmin.reduce(strip, axis=1))
        high = np.fmax(high, np.fmax.reduce(strip, axis=1))
    return low, high


def seconds(wall_times: Array, started: float) -> Array:
    """Since the run's start."""
    return np.nan_to_num(wall_times - started, False, 0, 0, 0)


def element(rows: Rows, subject: Trace | Band, indices: Array) -> Array:
    """The element that ``subject`` names, of each of these rows."""
    column = FIRST_LEAF + subject.leaf
    leaf = rows.stored.columns[column]
    if subject.element >= leaf.size:
        raise SubjectError(f"This leaf has {leaf.size} elements. Choose one of them.")
    place = np.unravel_index(subject.element, leaf.shape) if leaf.shape else ()
    region = tuple(slice(int(at), int(at) + 1) for at in place)
    return real(rows.take(column, indices, region), subject.part).reshape(-1).astype(float)


def measured(rows: Rows, trace: Trace, indices: Array) -> Array:
    """The number that ``trace`` draws for each of these rows."""
    if trace.measure == "element":
        return element(rows, trace, indices)
    if not len(indices):
        return np.empty(0)
    values = rows.take(FIRST_LEAF + trace.leaf, indices)
    if trace.measure == "non_finite":
        return np.sum([(~np.isfinite(strip)).sum(axis=1) for strip in strips(values)], 0, float)  # type: ignore[no-any-return]
    if trace.measure == "norm":
        return np.hypot.reduce([_norm(real(strip)) for strip in strips(values)], axis=0)  # type: ignore[no-any-return]
    return finite_range(values, trace.part)[trace.measure == "max"]


def _norm(values: Array) -> Array:
    """Scaled, so that squares of large or tiny values do not leave the range of float64."""
    sizes = np.abs(values, dtype=float)
    largest = sizes.max(axis=1)
    scale = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
    sizes /= scale[:, np.newaxis]
    return scale * np.sqrt(np.einsum("ij,ij->i", sizes, sizes))  # type: ignore[no-any-return]


def npy_pieces(rows: Rows, column: int, indices: Array) -> Iterator[bytes]:
    """The file's leading axes are those of ``indices``, which may be in any order."""
    leaf, flat = rows.stored.columns[column], indices.ravel()
    head = io.BytesIO()
    description = npy.dtype_to_descr(np.dtype(leaf.dtype))
    shape = (*indices.shape, *leaf.shape)
    npy.write_array_header_1_0(head, {"descr": description, "fortran_order": False, "shape": shape})
    yield head.getvalue()
    if not leaf.size:
        return
    length = batch_rows(leaf)
    for start in range(0, len(flat), length):
        yield rows.take(column, flat[start : start + length]).tobytes()
