"""Our way between rows and chunks, against Zarr's."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor_core.protocol.records import Leaf
from monitor_core.store.arrays import Chunking, StoredArray
from monitor_core.store.files import OnDisk

from harness import strategies
from harness.stored import assert_same_bits


def new_array(folder, leaf, rows, chunk, unique=False):
    chunking = Chunking.new(leaf, chunk, unique, shape=[rows, *leaf.shape])
    (folder / "a").mkdir()
    (folder / "a/zarr.json").write_text(json.dumps(chunking.metadata))
    return StoredArray.open(place := OnDisk(folder), "a", place.fetch)


def picks(length):
    places = st.integers(0, length - 1) if length else st.nothing()
    return st.slices(length) | places | st.lists(places).map(lambda each: np.array(each, int))


@settings(max_examples=100)
@given(data=st.data(), unique=st.booleans())
def test_each_reads_what_the_other_has_written(data, unique):
    series = strategies.series.filter(lambda each: each.leaves)
    block = data.draw(strategies.blocks(series))
    leaf, values = block.series.leaves[0], block.values[0]
    chunk = [data.draw(st.integers(1, 4)) for _ in values.shape]
    split = data.draw(st.integers(0, len(values)))
    picked = [data.draw(picks(length)) for length in values.shape[: data.draw(st.integers(1, 4))]]
    expected = values
    for axis, pick in reversed(list(enumerate(picked))):
        expected = expected[(*[slice(None)] * axis, pick, ...)]

    with tempfile.TemporaryDirectory() as name:
        ours = new_array(folder := Path(name), leaf, len(values), chunk, unique)
        theirs = zarr.open_array(folder / "a").with_config({"write_empty_chunks": True})
        put = lambda key, data: (folder / key).write_bytes(data)
        ours.write(0, [values[:split]], put)
        ours.write(split, list(values[split:, np.newaxis]), put)
        assert_same_bits(np.asarray(theirs[:], values.dtype), values)

        for file in folder.glob("a/c*"):
            file.unlink()
        theirs[:] = values
        assert_same_bits(ours.read(picked), expected)


@pytest.mark.parametrize(
    ("key", "harm", "fault"),
    [
        ("c.0", lambda data: data[:-1], "is cut short"),
        ("c.0", lambda data: b"\xff" + data[1:], "cannot be read"),
        ("zarr.json", lambda data: b"{}", "cannot be read"),
    ],
)
def test_a_file_with_the_wrong_bytes_is_named(tmp_path, key, harm, fault):
    array = new_array(tmp_path, Leaf(path="", dtype="int64", shape=()), 3, [100])
    array.write(0, [np.arange(3)], lambda key, data: (tmp_path / key).write_bytes(data))
    (tmp_path / "a" / key).write_bytes(harm((tmp_path / "a" / key).read_bytes()))

    with pytest.raises(ValueError, match=f"a/{key} {fault}"):
        StoredArray.open(array.place, "a", array.fetch).read([slice(None)])
