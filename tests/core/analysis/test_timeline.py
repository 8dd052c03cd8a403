from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monitor_core.analysis import finish, timeline
from monitor_core.analysis import rows as rows_module
from monitor_core.analysis.rows import Outline
from monitor_core.analysis.timeline import Timeline

from harness.memory import Table

row = st.tuples(st.integers(-5, 12), st.integers(0, 2), st.integers(0, 2))
tables = st.lists(row, min_size=1, max_size=40).map(
    lambda rows: Table(*zip(*rows, strict=True), np.zeros(len(rows)), seconds=range(len(rows)))
)


@given(tables, st.integers(1, 9), st.none() | st.integers(0, 2))
def test_at_each_moment_it_has_the_rows_that_are_current_then(table, pace, chain):
    followed = Timeline(chain)

    with patch.object(timeline, "BATCH_ROWS", 4):
        for count in range(1, len(table.arrays[0]) + 1, pace):
            series = table.at(count, fresh=3)
            finish(followed.scan_all(series.rows, series.cuts))

            wanted = series.index.only(
                np.isin(series.index.chain, range(3) if chain is None else chain)
            )
            np.testing.assert_equal(tuple(followed.index), tuple(wanted))


@given(tables, st.integers(1, 9))
def test_an_outline_is_the_same_however_its_rows_came(table, pace):
    rows, found = table.rows(), Outline()

    with patch.object(rows_module, "BATCH_ROWS", 4):
        for stop in [*range(0, rows.count, pace), rows.count]:
            found = found.extended(rows, stop)

    np.testing.assert_equal(tuple(found.tracks), tuple(Outline().extended(rows, rows.count).tracks))


def test_too_many_rows_are_thinned_to_the_same_steps_in_every_chain():
    steps = np.repeat(9 + 10 * np.arange(1000), 2)
    series, thin = Table(steps, np.tile([0, 1], 1000), 0, steps * 1.0).at(), Timeline(most=600)

    finish(thin.scan_all(series.rows, series.cuts))

    assert thin.thinned
    assert thin.index.step.tolist() == list(range(9, 10_000, 40)) * 2
