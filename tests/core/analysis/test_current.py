import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import histories, memory, runs
from harness.histories import Row
from harness.memory import Table

EXTREMES = [np.iinfo(np.int64).min, np.iinfo(np.int64).max]
any_rows = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.integers(0, 2),
        st.integers(-1, 2),
        st.integers(-2, 5) | st.sampled_from(EXTREMES),
    ),
    min_size=1,
).map(lambda rows: [Row(*row, number) for number, row in enumerate(rows)])


def fit(name="posterior", leaf="a", attempt=0, chains=2, steps=range(4), at=0):
    """Its rows are recorded a second apart, from the time ``at`` on."""
    step, chain = np.repeat(steps, chains), np.tile(range(chains), len(steps))
    times = at + np.arange(len(step)) // chains
    return runs.rows(step, {leaf: 1.0 * step}, name, chain, attempt, times)


def superseded(*blocks):
    return [folder for folder, series in memory.run(*blocks).items() if series.superseded]


@settings(max_examples=400)
@given(histories.histories() | any_rows)
def test_the_current_rows_are_those_of_a_replay(rows):
    run = memory.run(*histories.blocks(rows, lambda form, number: {str(form): number}))

    found = {}
    for series in run.values():
        chain, _, step, row = series.index
        numbers = series.rows.take(4, row)
        own = list(zip(zip(chain, step, strict=True), numbers, strict=True))
        chains = [c for first, last in series.chains for c in range(first, last + 1)]
        found[int(series.layout.leaves[0].path)] = own, chains, series.superseded

    assert found == {
        form: ([(key, row.number) for key, row in own.items()], sorted({c for c, _ in own}), old)
        for form, (own, old) in histories.expected(rows).items()
    }


@pytest.mark.parametrize("attempts", [(0, 1, 2), (0, 0, 0)], ids=["attempts", "a cell run again"])
def test_after_models_a_b_and_a_the_last_fit_has_the_statistics(attempts):
    fits = zip("aba", attempts, (0, 10, 20), strict=True)
    names = lambda leaf: (("posterior", leaf), ("sample_stats", "diverging"))
    run = memory.run(*(fit(*each, n, at=at) for leaf, n, at in fits for each in names(leaf)))

    a, b = run["posterior"], run["posterior_2"]

    assert [each.folder for each in run.with_role("draws")] == ["posterior"]
    assert (a.superseded, a.statistics.folder) == (False, "sample_stats")
    assert (b.superseded, b.statistics, len(b.index.row)) == (True, None, 8)


def test_a_resume_with_another_shape_replaces_only_the_steps_from_its_own_on():
    run = memory.run(fit(chains=1), fit(leaf="b", attempt=1, chains=1, steps=range(2, 6), at=9))

    assert (run["posterior"].index.step.tolist(), run["posterior"].superseded) == ([0, 1], False)
    assert run.latest("posterior").folder == "posterior_2"


def test_siblings_that_are_recorded_side_by_side_all_stay():
    layers = [fit("hidden", leaf, at=at / 10) for at, leaf in enumerate("abc")]
    one_step = [fit("hidden", leaf, steps=[0], at=at) for at, leaf in enumerate("abc")]
    last_batch = [fit("hidden", "a"), fit("hidden", "b", steps=[4], at=4), fit("hidden", "a", at=5)]

    assert superseded(*layers) == superseded(*one_step) == superseded(*last_batch) == []


def test_two_optimisers_under_one_name_keep_their_first_rows():
    """The second one's step 0 begins an attempt, which the first then joins."""
    first, second = fit("params", steps=[0]), fit("params", "b", attempt=1, at=1)

    run = memory.run(first, second, fit("params", attempt=1, steps=range(1, 4), at=2))

    assert [(len(each.index.row), each.superseded) for each in run.values()] == [(8, False)] * 2


def test_a_fit_without_statistics_or_warm_up_does_not_get_those_of_the_fit_before():
    names = ("warmup_posterior", "warmup_sample_stats", "posterior", "sample_stats")
    first = [fit(name, at=10 * (at // 2)) for at, name in enumerate(names)]
    second = fit(leaf="b", attempt=1, at=20)

    draws = memory.run(*first, second).latest("posterior")

    assert (draws.statistics, draws.warmup, draws.warmup_apart) == (None, None, False)
    assert superseded(*first, second) == list(names)


def test_draws_keep_their_warm_up_when_they_go_on_and_lose_it_to_a_fit_that_has_just_begun():
    first = [fit("warmup_posterior"), fit(at=10)]

    again = memory.run(*first, fit(attempt=1, at=20))["posterior"]
    begun = memory.run(*first, fit("warmup_posterior", attempt=1, at=20))["posterior"]

    assert again.warmup.folder == "warmup_posterior"
    assert (begun.warmup, begun.warmup_apart) == (None, True)


def test_names_that_count_their_attempts_apart_are_paired_by_time():
    run = memory.run(fit(), fit(attempt=1, at=10), fit("sample_stats", at=10))

    assert run["posterior"].statistics.folder == "sample_stats"


@pytest.mark.parametrize(
    ("name", "chains", "role"),
    [
        ("posterior", 1, "draws"),
        ("a/b/posterior", 1, "draws"),
        ("position", 2, "draws"),
        ("position", 1, None),
        ("my_posterior", 2, None),
        ("fit/warmup_posterior", 1, "warmup"),
        ("warmup_steps", 1, None),
        ("fit/sample_stats", 1, "statistics"),
        ("warmup_sample_stats", 1, "warmup_statistics"),
    ],
)
def test_a_role_comes_from_the_name(name, chains, role):
    (series,) = memory.run(fit(name, chains=chains)).values()

    assert series.role == role


def test_the_draws_that_to_arviz_takes_come_first():
    run = memory.run(fit("position"), fit(), fit("a/posterior"), fit("b/posterior"))

    names = [each.name for each in run.with_role("draws")]

    assert names == ["posterior", "b/posterior", "a/posterior", "position"]


def test_a_run_with_one_attempt_and_no_siblings_is_not_read():
    table = Table(range(9), 0, 0, np.ones(9), "posterior")
    series = table.at()

    assert (series.role, series.superseded, series.chains) == ("draws", False, [(0, 0)])
    assert (len(series.cuts.step), table.steps_read) == (0, 0)


def test_its_rows_are_freed_without_waiting_for_a_collection():
    run = memory.run(fit(), fit(attempt=1), fit("sample_stats"))
    assert run["posterior"].statistics.index.row.size
    rows = weakref.ref(run["posterior"].rows)

    gc.disable()
    try:
        del run
        assert rows() is None
    finally:
        gc.enable()
