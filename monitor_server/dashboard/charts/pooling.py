"""Shrinks an array to the cells of a heatmap."""

import numpy as np

from monitor_core.protocol.records import Array


def group_size(length: int, cells: int) -> int:
    return -(-length // cells)


def means(values: Array, down: int, across: int) -> Array:
    """One float64 for each ``down`` by ``across`` elements of the first two axes."""
    if down == across == 1:
        return values.astype(float)
    starts = np.arange(0, values.shape[1], across)
    widths = np.diff(starts, append=values.shape[1]).reshape(-1, *[1] * (values.ndim - 2))
    strips = (values[top : top + down] for top in range(0, len(values), down))
    return np.stack(
        [np.add.reduceat(s.sum(axis=0, dtype=float), starts) / (widths * len(s)) for s in strips]
    )


def extremes(values: Array, down: int, across: int) -> Array:
    """Of each ``down`` by ``across`` elements of a matrix, NaN or else the one furthest from 0.

    A last axis of two holds it and its place in the group, counted row by row.
    """
    starts, cells = np.arange(0, values.shape[1], across), []
    for top in range(0, len(values), down):
        strip = values[top : top + down]
        sizes = np.zeros(len(starts) * across)
        low, high = strip.min(axis=0).astype(float), strip.max(axis=0)
        np.maximum(-low, high, out=sizes[: len(low)])
        column = sizes.reshape(-1, across).argmax(axis=1)
        chosen = strip[:, starts + column].astype(float)
        row = np.abs(chosen).argmax(axis=0)
        cells.append(np.column_stack([chosen[row, np.arange(len(row))], row * across + column]))
    return np.stack(cells)
