import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor_core.analysis import finish
from monitor_core.analysis import tally as tallying
from monitor_core.analysis.tally import Tally
from monitor_core.protocol.records import Description

from harness import histories, memory
from harness.runs import rows

NAN = math.nan


def results(*blocks):
    return finish(Tally().results(memory.run(*blocks)))


def tree(form, numbers):
    """Siblings, which share the scalar."""
    return {"value": np.sin(numbers), "other": np.zeros((len(numbers), 2 + form))}


@settings(max_examples=60)
@given(histories.histories(), st.integers(1, 40))
def test_only_current_rows_count_however_they_arrived(history, pace):
    tally = Tally()
    for stop in [*range(pace, len(history), pace), len(history)]:
        found = finish(tally.results(memory.run(*histories.blocks(history[:stop], tree))))

    forms = histories.expected(history).values()
    standing = [row for own, superseded in forms if not superseded for row in own.values()]
    chains = [[r for r in standing if r.chain == c] for c in {row.chain for row in standing}]
    values = [np.sin([row.number for row in own]) for own in chains]
    last, *extremes = found["x/value"]
    assert extremes == pytest.approx([np.mean([f(each) for each in values]) for f in (min, max)])
    assert last == pytest.approx(results(*histories.blocks(history, tree))["x/value"][0])
    if len({row[:4] for row in history}) == len(history) and len(forms) == 1:
        ends = [max(own, key=lambda row: row.step).number for own in chains]
        assert last == pytest.approx(np.sin(ends).mean())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([3, NAN, 1, 2]), (2, 1, 3)),
        (np.array([3, -np.inf, 1, NAN]), ("NaN", "-Infinity", 3)),
        (np.full(4, NAN), ("NaN", "NaN", "NaN")),
        (np.array([-4 + 1j, -5 + 9j, -5.5, -5.25 - 1j], "c8"), (-5.25, -5.5, -4)),
        (2**62 + np.array([2, 1, 5, 3]), (2**62 + 3, 2**62 + 1, 2**62 + 5)),
        (np.array([0, 0, 2**64 - 1, 1], "u8"), (1, 0, 2**64 - 1)),
        (np.array([False, True, True, False]), (0, 0, 1)),
        (np.arange(4.0).reshape(4, 1), (3, 0, 3)),
    ],
)
@pytest.mark.parametrize("chains", [1, 3])
def test_every_kind_of_scalar_is_kept_exactly(values, expected, chains):
    assert results(*(rows(range(4), values, chain=c) for c in range(chains))) == {"x": expected}


def test_the_last_value_is_of_the_highest_current_step():
    assert results(rows([5, 3, 4], np.array([50, 30, 40])))["x"] == (50, 30, 50)
    again = rows(range(5), np.array([0, 1, 2, 3, 4])), rows(range(2), np.array([7, 6]), fit=1)
    assert results(*again)["x"] == (6, 6, 7)


calls = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4), st.integers(1, 4)), min_size=1)


@given(calls, st.integers(1, 9))
def test_a_step_counts_with_the_mean_of_its_last_call_s_repeats(calls, pace):
    made = [(chain, step, call) for call, (chain, step, n) in enumerate(calls) for _ in range(n)]
    chain, step, call = np.array(made).T
    values, tally = np.sin(np.arange(len(made))), Tally()
    table = memory.Table(step, chain, 0, values, seconds=call, repeats=True)

    with patch.object(tallying, "BATCH_ROWS", 4):
        for count in [*range(pace, len(made), pace), len(made)]:
            found = finish(tally.results(memory.current({"x": table.rows(count)})))

    last_calls = dict(sorted({(c, s): at for c, s, at in made}.items()))
    means = [
        [values[call == at].mean() for (c, _), at in last_calls.items() if c == own]
        for own in set(chain)
    ]
    expected = np.mean([[own[-1], min(own), max(own)] for own in means], axis=0)
    assert found["x"] == pytest.approx(expected)


def test_a_result_is_named_by_its_series_and_leaf_and_a_tensor_has_none():
    metrics = {"acc": np.ones(1), "by/class": np.ones(1), "w": np.ones((1, 2))}

    assert list(results(rows([0], metrics, "val"), rows([0], np.ones(1), "loss"))) == [
        *["loss", "val/acc", "val/by/class"]
    ]


def test_rows_whose_steps_rise_are_read_once():
    table, tally = memory.Table(np.arange(100) // 4, np.arange(100) % 4, 0, np.ones(100)), Tally()

    for count in (10, 50, 100):
        finish(tally.results(memory.current({"x": table.rows(count)})))

    assert table.values_read == 100


def test_a_chain_that_has_no_draws_yet_does_not_get_those_of_chain_0():
    first = rows(range(4), np.arange(4.0), "posterior")
    second = rows(range(2), np.ones(2), "posterior", chain=1)
    run = memory.run(first, second, described={"posterior": Description(warmup=2)})

    assert finish(Tally().by_chain(run)) == {0: {"posterior": (2.5, 2, 3)}, 1: {}}
