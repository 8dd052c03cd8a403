import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor_server.dashboard.charts import digest
from monitor_server.dashboard.charts.lines import ChainBand, Lines, member_means
from monitor_server.dashboard.charts.spans import Spans
from monitor_server.dashboard.charts.views import OPEN_END, Band, SubjectError, Trace
from monitor_server.diagnostics.cache import Cache

from harness.memory import Table

stretch = st.tuples(
    st.integers(-50, 900),
    st.integers(0, 2),
    st.integers(0, 1),
    st.lists(st.floats(width=32), min_size=1, max_size=40),
)
windows = st.none() | st.tuples(st.integers(-60, 900), st.integers(1, 500)).map(
    lambda pair: (pair[0], sum(pair))
)


def lines(folder, **fields):
    return Lines(Trace(**{"folder": "x", "leaf": 0, "chains": (0,), **fields}), Cache(folder, 0))


def spans_of(found):
    return Spans(
        *np.reshape(
            [[*key, *rest] for key, rest in sorted(found.cells.items())], (-1, len(Spans._fields))
        ).T
    )


@given(st.lists(stretch, min_size=1, max_size=7), windows, st.integers(1, 100), st.integers(0, 9))
def test_each_row_counts_once_and_lies_within_a_span_at_its_place(
    follow, stretches, window, instalment, fresh
):
    rows = [(s + i, c, a, v) for s, c, a, values in stretches for i, v in enumerate(values)]
    step, chain, attempt, value = map(np.array, zip(*rows, strict=True))
    series, shown = Table(step, chain, attempt, value), chain != 1
    replaced = series.at().cuts.replace(chain, attempt, step)
    growing = [series.at(n, fresh) for n in range(instalment, len(step), instalment)]

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(digest, BLOCK_ROWS=16, _SPANS_IN_A_BLOCK=4),
    ):
        # As it grows; then from the digest that this left, made whole; then from the whole digest.
        for moments in ([*growing, series.at()], [series.at()], [series.at()]):
            found = follow(lines(Path(folder), chains=(0, 2), window=window, bins=16), moments)
            spans = spans_of(found)

            if not window:
                assert spans.rows[spans.replaced == 1].sum() == (shown & replaced).sum()
            low, high = window or (-np.inf, np.inf)
            inside = shown & (low <= step) & (step <= high)
            for counts, counted in ((spans.rows, True), (spans.non_finite, ~np.isfinite(value))):
                assert (inside & counted).sum() <= counts.sum() <= (shown & counted).sum()
            for at in np.flatnonzero(inside):
                line = (spans.chain == chain[at]) & (spans.attempt == attempt[at])
                line &= spans.replaced == replaced[at]
                own = spans.only(line & (spans.first_x <= step[at]))
                own = own.only(
                    (step[at] <= own.last_x) & (own.last_x - own.first_x <= 2 * found.width)
                )
                holds = (own.low <= value[at]) & (value[at] <= own.high)
                assert (holds if np.isfinite(value[at]) else own.non_finite).any()
            points = set(zip(step.tolist(), value.tolist(), strict=True))
            for x, y in (
                (spans.low_x, spans.low),
                (spans.high_x, spans.high),
                (spans.last_x, spans.last),
            ):
                assert set(zip(x[~np.isnan(y)], y[~np.isnan(y)], strict=True)) <= points


def test_of_thousands_of_attempts_the_last_stay_apart_and_the_rest_keep_their_spike(
    follow, tmp_path
):
    attempts = np.repeat(np.arange(20_000), 10)
    values = 1.0 * attempts
    values[1234] = -9
    series = Table(np.tile(range(10), 20_000), 0, attempts, values)

    spans = spans_of(follow(lines(tmp_path), [series.at()]))

    assert set(spans.attempt) == set(range(19_991, 20_000))
    assert spans.low[spans.replaced == 0].tolist() == [19_999] * 10
    assert (spans.low.min(), spans.low_x[spans.low.argmin()], spans.rows.sum()) == (-9, 4, 200_000)


def test_with_a_digest_a_view_reads_only_the_blocks_that_it_zooms_into(follow, tmp_path):
    values = np.zeros(1_000_000)
    values[777_777] = 5
    series = Table(np.arange(len(values)), 0, 0, values)
    follow(lines(tmp_path), [series.at()])

    for window, most in [(None, 0), ((100, 900_000), 0), ((777_770, 777_780), digest.BLOCK_ROWS)]:
        series.values_read = 0
        spans = spans_of(follow(lines(tmp_path, window=window), [series.at()]))

        assert series.values_read <= most
        assert (spans.high.max(), spans.high_x[spans.high.argmax()]) == (5, 777_777)
        assert spans.last_x.max() == 999_999


@pytest.mark.parametrize("axis", ["step", "time"])
def test_a_resume_has_only_the_blocks_that_it_replaces_digested_again(follow, tmp_path, axis):
    steps = np.concatenate([np.arange(400_000), np.arange(100_000), np.arange(90_000, 90_005)])
    series = Table(steps, 0, np.repeat([0, 1, 2], [400_000, 100_000, 5]), 1.0 * steps)
    follow(lines(tmp_path, axis=axis), [series.at(500_000)])
    series.values_read = 0

    spans = spans_of(follow(lines(tmp_path, axis=axis), [series.at()]))

    assert series.values_read <= 2 * digest.BLOCK_ROWS
    assert spans.rows[spans.replaced == 0].sum() == 90_005
    assert spans.rows.sum() == len(steps)


def test_a_job_that_is_resumed_often_keeps_what_was_rolled_back_off_its_line(follow, tmp_path):
    steps = np.concatenate([np.arange(12) + 10 * attempt for attempt in range(30)])
    values = np.tile([1.0] * 10 + [np.nan] * 2, 30)

    series = Table(steps, 0, np.repeat(range(30), 12), values)
    spans = spans_of(follow(lines(tmp_path), [series.at(len(steps) - 2)]))

    current = spans.only(spans.replaced == 0)
    assert (current.rows.sum(), current.non_finite.sum(), spans.non_finite.sum()) == (300, 0, 58)


def test_a_zoom_between_two_rows_has_both(follow, tmp_path):
    series = Table(100 * np.arange(9), 0, 0, np.arange(9.0))

    spans = spans_of(follow(lines(tmp_path, window=(410, 420)), [series.at()]))

    assert (spans.last[0], spans.first[1]) == (4, 5)


def test_a_nan_just_outside_a_zoom_is_in_no_span_that_reaches_into_it(follow, tmp_path):
    values = np.zeros(300_000)
    values[[999, 290_001]] = np.nan
    series = Table(np.arange(len(values)), 0, 0, values)

    spans = spans_of(follow(lines(tmp_path, window=(1000, 290_000), bins=16), [series.at()]))

    assert not spans.non_finite[(spans.last_x >= 1000) & (spans.first_x <= 290_000)].any()


def test_a_window_with_no_end_is_as_fine_as_one_that_ends_at_the_last_row(follow, tmp_path):
    series = Table(np.arange(5000), 0, 0, np.random.default_rng(0).random(5000))
    closed, endless = (
        follow(lines(tmp_path, window=(4000, end), bins=16), [series.at(4500), series.at()])
        for end in (4999, OPEN_END)
    )

    assert endless.width == closed.width
    np.testing.assert_allclose(spans_of(endless), spans_of(closed))


@given(st.integers(0, 9), windows, st.integers(1, 400), st.sampled_from([0.3, 0.9, 0.999]))
def test_a_smoothed_value_is_the_same_in_any_zoom(follow, seed, window, instalment, weight):
    step, chain = np.tile(np.repeat(np.arange(100), 2), 2), np.tile([0, 1], 200)
    values = np.random.default_rng(seed).normal(size=400)
    values[[0, 77]] = np.nan
    series = Table(step, chain, np.repeat([0, 1], 200), values)
    moments = [series.at(n, 3) for n in [*range(instalment, 400, instalment), 400]]

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(digest, BLOCK_ROWS=64, _SPANS_IN_A_BLOCK=4),
    ):
        for seen in (moments, [series.at()]):
            view = lines(Path(folder), chains=(0, 1), window=window, smoothing=weight)
            spans = spans_of(follow(view, seen))

            for attempt, own, x, y in zip(
                spans.attempt, spans.chain, spans.last_x, spans.last, strict=True
            ):
                past = values.reshape(2, 100, 2)[int(attempt), : int(x) + 1, int(own)]
                finite = past[np.isfinite(past)]
                weights = weight ** np.arange(len(finite))[::-1]
                mean = np.average(finite, weights=weights) if np.isfinite(past[-1]) else np.nan
                np.testing.assert_allclose(y, mean, atol=1e-12)


def test_a_damaged_digest_is_made_anew(follow, tmp_path):
    series = Table(np.arange(70_000), 0, 0, np.arange(70_000.0))
    before = follow(lines(tmp_path), [series.at()])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:1000])

    np.testing.assert_equal(follow(lines(tmp_path), [series.at()]).cells, before.cells)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"measure": "norm"}, [5, 5e300, np.nan]),
        ({"measure": "min"}, [-4, 0, 1]),
        ({"measure": "max"}, [3, 4e300, 2]),
        ({"measure": "non_finite"}, [0, 0, 2]),
        ({"element": 2}, [-4, 4e300, 2]),
    ],
)
def test_a_tensor_is_traced_by_a_measure_of_each_row(follow, tmp_path, fields, expected):
    values = np.array([[3, 0, -4, 0], [3e300, 0, 4e300, 0], [1, np.nan, 2, np.inf]])

    found = follow(lines(tmp_path, **fields), [Table(range(3), 0, 0, values.reshape(3, 2, 2)).at()])

    np.testing.assert_allclose(spans_of(found).last, expected)


def test_an_element_that_is_not_there_is_refused(follow, tmp_path):
    with pytest.raises(SubjectError, match="has 2 elements"):
        follow(lines(tmp_path, element=2), [Table([0], 0, 0, np.ones((1, 2))).at()])


BAND = Band(kind="band", folder="x", leaf=0)


def combined(*points, **options):
    return member_means(*points, **options).cells()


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
    monkeypatch.setattr("monitor_server.dashboard.charts.lines._MOST_ROWS", 100)
    step, chain = np.divmod(np.arange(400), 4)

    found = follow(ChainBand(BAND, 0), [Table(step, chain, 0, 1.0 * step + chain).at()])

    assert found.thinned
    assert [cell[:3] for cell in found.cells.values()] == [
        [s, s, s + 1.5] for s in range(0, 100, 4)
    ]
