"""A view that is fed in instalments equals the reduction of all the rows at once."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monitor_client.protocol.records import Leaf
from monitor_server.rows import Rows
from monitor_server.store.series import FIRST_LEAF
from monitor_server.views.lines import Lines
from monitor_server.views.picture import Picture
from monitor_server.views.tiles import Tiles

row = st.tuples(st.integers(-50, 5000), st.integers(0, 2), st.floats(width=32))
instalments = st.lists(st.lists(row, min_size=1, max_size=20), min_size=1, max_size=5)


def follow(view, parts):
    """The cells that browsers hold in the end, however often they looked, and the last fields."""
    picture, tail = Picture(view), ()
    browsers = {period: ({}, 0) for period in (1, 2, 1000)}

    def look(period):
        cells, version = browsers[period]
        if version < picture.version:
            update, key = picture.since(version), view.key_fields
            new = {tuple(cell[:key]): cell[key:] for cell in update.cells.tolist()}
            browsers[period] = new if update.reset else cells | new, picture.version
        return browsers[period][0]

    for steps, chains, values in parts:
        tail += ((steps, chains, np.zeros_like(chains), steps * 1.0, values),)
        rows = Rows(None, 0, tail, sum(len(part[0]) for part in tail))
        while picture.behind(rows):
            picture.apply(picture.read(rows))
            for period in browsers:
                if picture.version % period == 0:
                    look(period)
    for period in browsers:
        np.testing.assert_equal(look(period), look(1))
    return look(1), picture.since(0).fields


def columns(part):
    return tuple(map(np.array, zip(*part, strict=True)))


@given(instalments)
def test_lines_keep_the_extremes_and_count_each_row_once(parts):
    cells, fields = follow(Lines(FIRST_LEAF, (0, 2)), map(columns, parts))

    bins = {}
    for step, chain, value in (row for part in parts for row in part if row[1] != 1):
        bins.setdefault((chain, 0, step // fields["width"]), []).append((step, value))
    assert cells.keys() == bins.keys()
    for key, rows in bins.items():
        rows.sort(key=lambda row: row[0])
        finite = [value for _, value in rows if np.isfinite(value)]
        extremes = [min(finite, default=np.nan), max(finite, default=np.nan)]
        counts = [len(rows), len(rows) - len(finite)]
        expected = [rows[0][0], rows[-1][0], *extremes, rows[-1][1], *counts]
        np.testing.assert_array_equal(cells[key], expected)


@given(instalments)
def test_a_vector_shows_the_latest_row_of_each_bin(parts):
    view = Tiles(FIRST_LEAF, Leaf(path="", dtype="float64", shape=(2,)), chain=1)
    fed = [(s, c, np.column_stack([v, -v])) for s, c, v in map(columns, parts)]

    cells, fields = follow(view, fed)

    rows = (row for part in parts for row in part if row[1] == 1)
    np.testing.assert_equal(cells, {(s // fields["width"],): [s, v, -v] for s, _, v in rows})


def test_a_large_tensor_is_shown_as_means_of_its_latest_row():
    values = np.random.default_rng(0).random((2, 3, 100, 131))
    view = Tiles(FIRST_LEAF, Leaf(path="", dtype="float64", shape=(3, 100, 131)), chain=0)

    cells, fields = follow(view, [(np.array([4, 5]), np.zeros(2, int), values)])

    assert (fields["group"], fields["shape"]) == ((3, 2), [100, 66])
    step, *means = cells[0,]
    assert step == 5
    np.testing.assert_allclose(means[0], values[1, 0, :3, :2].mean())
    np.testing.assert_allclose(means[-1], values[1, 2, -3:, -1].mean())
