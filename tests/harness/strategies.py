from typing import get_args

import numpy as np
from hypothesis import strategies as st

from monitor_core.protocol.records import Block, Leaf, Series, StoredDtype

leaves = st.builds(
    Leaf,
    path=st.text(max_size=6) | st.sampled_from(["step", "Step", "row", "a/b", "a.b", ".."]),
    dtype=st.sampled_from(get_args(StoredDtype)),
    shape=st.lists(st.integers(0, 3), max_size=3).map(tuple),
) | st.builds(
    Leaf,
    path=st.text(max_size=6),
    dtype=st.just("string"),
    shape=st.just(()),
    kind=st.sampled_from(["text", "table"]),
)
series = st.builds(
    Series,
    name=st.text(min_size=1, max_size=6) | st.sampled_from(["x", "X", "zarr.json", "../x"]),
    leaves=st.lists(leaves, max_size=3).map(tuple),
)


@st.composite
def blocks(draw, of=series):
    """Rows of arbitrary bits, so with every kind of NaN."""
    chosen, rows = draw(of), draw(st.integers(1, 5))
    noise = np.random.default_rng(draw(st.integers(0, 2**32)))
    columns = []
    for leaf in chosen.columns:
        if leaf.is_string:
            columns.append(np.array([draw(st.text()) for _ in range(rows)], object))
            continue
        data = np.frombuffer(noise.bytes(rows * leaf.nbytes), np.uint8)
        values = data % 2 == 1 if leaf.dtype == "bool" else data.view(leaf.dtype)
        columns.append(values.reshape(rows, *leaf.shape))
    return Block(chosen, tuple(columns))
