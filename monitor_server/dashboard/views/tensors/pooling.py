"""Shrinks an array to the cells of a heatmap."""

import numpy as np

from monitor_client.protocol.records import Array
from monitor_server.dashboard.views.subjects import Pooling


def group_size(length: int, cells: int) -> int:
    return -(-length // cells)


def pooled(values: Array, down: int, across: int, pooling: Pooling) -> Array:
    """One float64 for each ``down`` by ``across`` elements of the first two axes.

    Either way, a cell is not finite if any of its elements is not.
    """
    if down == across == 1:
        return values.astype(float)
    starts = np.arange(0, values.shape[1], across)
    widths = np.diff(starts, append=values.shape[1]).reshape(-1, *[1] * (values.ndim - 2))
    cells = []
    for top in range(0, len(values), down):
        strip = values[top : top + down]
        if pooling == "mean":
            sums = np.add.reduceat(strip.sum(axis=0, dtype=float), starts)
            cells.append(sums / (widths * len(strip)))
        else:
            low = np.minimum.reduceat(strip.min(axis=0), starts).astype(float)
            high = np.maximum.reduceat(strip.max(axis=0), starts).astype(float)
            cells.append(np.where(-low > high, low, high))
    return np.stack(cells)
