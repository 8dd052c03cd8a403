import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor_core.analysis.timeline import Timeline
from monitor_server.dashboard.charts.heatmaps import Planes, Tiles
from monitor_server.dashboard.charts.views import Histogram, Plane, SubjectError, Sweep

from harness.memory import Table

LEAF = {"folder": "x", "leaf": 0, "chain": 0}
row = st.tuples(st.integers(-5, 40) | st.integers(0, 5000), st.integers(0, 1), st.integers(0, 2))
histories = st.lists(row, min_size=1, max_size=40)


def moments(series, count, instalment):
    return [series.at(n, 3) for n in [*range(instalment, count, instalment), count]]


@given(histories, st.integers(1, 40))
def test_a_sweep_shows_the_last_row_of_each_bin(follow, rows, instalment):
    series = Table(*zip(*rows, strict=True), np.arange(len(rows))[:, None] * [1, -1])
    view = Tiles(Sweep(kind="sweep", **LEAF), series.leaf, Timeline(0))

    found = follow(view, moments(series, len(rows), instalment))

    own = [(step, at) for chain, _, step, at in zip(*series.at().index, strict=True) if chain == 0]
    assert found.cells == {(step // found.width,): [step, at, -at] for step, at in own}


def test_a_histogram_counts_the_finite_values_as_numpy_does(follow):
    values = np.random.default_rng(0).normal(size=(3, 50, 20))
    values[1, 0, :2], values[2] = (np.nan, np.inf), 7
    series = Table(range(3), 0, 0, values)

    found = follow(
        Tiles(Histogram(kind="histogram", **LEAF), series.leaf, Timeline(0)), [series.at()]
    )

    for step in range(2):
        finite = values[step][np.isfinite(values[step])]
        counts, _ = np.histogram(finite, 64)
        assert found.cells[step,] == [step, finite.min(), finite.max(), *counts]
    assert found.cells[2,][:4] == [2, 7, 7, 1000]


@pytest.fixture
def plane(follow):
    def show(values, **fields):
        series = Table(10 * np.arange(len(values)), 0, 0, values)
        subject = Plane(**{"kind": "plane", "down": 0, "across": 1, **LEAF, **fields})
        found = follow(Planes(subject, series.leaf, Timeline(0)), [series.at(fresh=1)])
        return found, np.reshape(found.cells[0,], (found.planes, *found.shape, -1)).squeeze()

    return show


def test_a_large_matrix_keeps_its_outliers_and_zooms_to_exact_values(plane):
    values = np.random.default_rng(0).random((1, 300, 131))
    values[0, 299, 130], values[0, 4, 4] = -7, np.nan

    found, placed = plane(values)
    extremes, places = np.moveaxis(placed, -1, 0)
    _, means = plane(values, pooling="mean")
    _, zoomed = plane(values, box=(200, 300, 100, 999))

    assert (found.group, extremes.shape) == ((3, 2), (100, 66))
    np.testing.assert_equal(extremes[[0, 1, -1], [0, 2, -1]], [values[0, :3, :2].max(), np.nan, -7])
    rows, columns = np.divmod(places.astype(int), 2) + np.indices((100, 66)) * [[[3]], [[2]]]
    np.testing.assert_equal(values[0, rows, columns], extremes)
    np.testing.assert_allclose(means[-1, -1], values[0, -3:, -1].mean())
    np.testing.assert_equal(zoomed, values[0, 200:, 100:])


def test_a_batch_of_images_is_shown_from_its_index_on(plane):
    values = np.random.default_rng(0).random((1, 3, 50, 8, 9))

    found, shown = plane(values, batch=1, channel=0, down=2, across=3, index=(0, 36))

    assert found.planes == 14
    np.testing.assert_equal(shown, np.moveaxis(values[0, :, 36:], 0, -1))


def test_a_zoomed_sweep_has_no_row_from_outside_the_zoom(follow):
    series = Table(10 * np.arange(9), 0, 0, np.ones((9, 2)))

    for window, steps in [((10.5, 40), [20, 30, 40]), ((11, 19), [])]:
        view = Tiles(Sweep(kind="sweep", **LEAF, window=window), series.leaf, Timeline(0))
        assert sorted(cell[0] for cell in follow(view, [series.at()]).cells.values()) == steps


def test_any_two_axes_of_any_step_can_be_shown(plane):
    values = np.random.default_rng(0).random((3, 2, 3, 4, 5))

    found, shown = plane(values, down=3, across=1, index=(1, 0, 2, 0), step=19)

    assert (found.previous, found.step, found.next) == (0, 10, 20)
    np.testing.assert_equal(shown, values[1, 1, :, 2, :].T)


def test_a_plane_empties_when_a_new_attempt_has_no_row_of_its_chain_yet(follow):
    series = Table([0, 0], [0, -1], [0, 1], np.ones((2, 2, 2)))
    subject = Plane(kind="plane", down=0, across=1, **LEAF)

    found = follow(Planes(subject, series.leaf, Timeline(0)), [series.at(1), series.at(2)])

    assert found.cells == {}


def test_a_difference_of_unsigned_values_has_its_sign(plane):
    _, shown = plane(np.uint8([[[5, 0]], [[3, 255]]]), versus=0)

    assert shown.tolist() == [-2, 255]


@pytest.mark.parametrize(
    "fields", [{"across": 0}, {"down": 2}, {"index": (2,)}, {"box": (2, 9, 0, 1)}]
)
def test_a_slice_that_is_not_there_is_refused(plane, fields):
    with pytest.raises(SubjectError, match="2"):
        plane(np.ones((1, 2, 2)), **fields)
