"""Reads a run as the contract describes it, with Zarr alone."""

from dataclasses import dataclass

import numpy as np
import zarr


@dataclass
class Series:
    step: np.ndarray
    chain: np.ndarray
    attempt: np.ndarray
    wall_time: np.ndarray
    leaves: dict
    """By path."""

    @property
    def value(self):
        return self.leaves[""]

    @property
    def keys(self):
        return list(zip(self.chain.tolist(), self.step.tolist(), strict=True))

    def sorted(self):
        order = np.lexsort((self.step, self.chain))
        index = (column[order] for column in (self.step, self.chain, self.attempt, self.wall_time))
        return Series(*index, {path: leaf[order] for path, leaf in self.leaves.items()})


class Stored:
    def __init__(self, folder):
        """``folder`` may also be a Zarr store."""
        self.folder = folder
        self.group = zarr.open_group(folder, mode="r")
        self.attrs = dict(self.group.attrs)

    @property
    def names(self):
        return sorted(group.attrs["name"] for _, group in self.group.groups())

    def siblings(self, name):
        groups = (group for _, group in sorted(self.group.groups()))
        return [_read(group) for group in groups if group.attrs["name"] == name]

    def __getitem__(self, name):
        (series,) = self.siblings(name)
        return series


def _read(group):
    index = (group[name][:] for name in ("step", "chain", "attempt", "wall_time"))
    return Series(
        *index, {a.attrs["path"]: a[:] for _, a in sorted(group.arrays()) if "path" in a.attrs}
    )


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == object:
        assert actual.tolist() == expected.tolist()
    elif actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("equal as numbers, but not bit for bit")
