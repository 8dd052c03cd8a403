import numpy as np

from monitor_server.dashboard.charts import lines
from monitor_server.dashboard.charts.lines import ChainBand, combined
from monitor_server.dashboard.charts.views import Band

from harness.memory import Table

BAND = Band(kind="band", folder="x", leaf=0)


def test_each_member_counts_once_in_a_bin_however_many_rows_it_has_there():
    member, x, y = np.array([[7, 0, 1], [7, 1, 3], [9, 1, 10], [9, 255, 5]]).T

    assert combined(member, x, y, bins=16)[:, 1:].tolist() == [
        [0, 1, 6, 2, 10, 2, 0],
        [255, 255, 5, 5, 5, 1, 0],
    ]


def test_a_member_that_is_not_finite_is_counted_and_left_out():
    y = np.array([1e308, np.nan, 1e308, np.inf, np.nan, np.nan])

    cells = combined(np.repeat(range(3), 2), np.tile(range(2), 3), y)

    np.testing.assert_equal(cells[:, 3:], [[1e308] * 3 + [3, 1], [np.nan] * 3 + [3, 3]])


def test_a_zoom_leaves_the_smoothed_values_as_they_were():
    member, x = np.divmod(np.arange(200), 100)
    y = np.random.default_rng(0).normal(size=200)

    whole, zoomed = (combined(member, x, y, window, smoothing=0.9) for window in (None, (90, 120)))

    np.testing.assert_equal(zoomed[:, 1:], whole[90:, 1:])
    assert not combined(member, x, y, (200, 300)).size


def test_the_band_of_a_series_is_of_the_current_rows_of_all_its_chains(follow):
    values = np.random.default_rng(0).normal(size=(2, 10, 20))
    attempt, step, chain = np.indices(values.shape).reshape(3, -1)
    series = Table(step + 5 * attempt, chain, attempt, values.ravel())

    found = follow(ChainBand(BAND, 0), [series.at(n) for n in (33, 200, 210, 400)])

    current = np.concatenate([values[0, :5], values[1]])
    expected = [current.mean(axis=1), current.min(axis=1), current.max(axis=1), [20] * 15]
    np.testing.assert_allclose(np.array(list(found.cells.values()))[:, 2:6].T, expected)


def test_a_long_series_is_thinned_to_whole_steps_and_says_so(follow, monkeypatch):
    monkeypatch.setattr(lines, "_MOST_ROWS", 100)
    step, chain = np.divmod(np.arange(400), 4)

    found = follow(ChainBand(BAND, 0), [Table(step, chain, 0, 1.0 * step + chain).at()])

    assert found.thinned
    assert [cell[:3] for cell in found.cells.values()] == [
        [s, s, s + 1.5] for s in range(0, 100, 4)
    ]
