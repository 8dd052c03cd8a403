"""Writes rows of a leaf as a .npy file, in pieces, since it may not fit in memory."""

import io
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from monitor_core.analysis.rows import Rows, batch_rows
from monitor_core.protocol.records import Array


def pieces(rows: Rows, column: int, indices: Array) -> Iterator[bytes]:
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
