"""A check that is a plain function is shown current rows, in bounded work that is done once."""

import re
import textwrap

import numpy as np
import pytest

from monitor_core import checks
from monitor_core.health import window
from monitor_core.health.examination import Memo, RunView

from harness import memory, runs
from harness.memory import Table


def shown(table, memo=None, count=None, **fields):
    """The windows that a check is called with."""
    windows = []
    view = RunView(memory.current({"x": table.rows(count)}), **fields)
    list(window.for_each_scalar(windows.append)(view, memo or Memo()))
    return windows


def test_the_example_finds_the_first_chain_of_a_loss_that_fell_below_zero():
    example = {}
    exec(textwrap.dedent(re.search(r"(?s)::\n(.*?)\n\S", checks.__doc__)[1]), example)
    blocks = [
        runs.rows(range(3), np.array([2.0, 1.0, last]), name, chain=chain)
        for name in ("val/loss", "weight")
        for chain, last in enumerate([0.5, -1.5, -2.5])
    ]

    *_, report = filter(None, example["check"](RunView(memory.run(*blocks)), Memo()))

    (finding,) = report.findings
    assert finding.text == "val/loss has fallen below zero, to -1.5."
    assert (finding.series, finding.evidence.chain) == ("val/loss", 1)


@pytest.mark.parametrize("read_rows", [100, window.READ_ROWS])
def test_a_window_has_the_ends_of_the_current_rows(monkeypatch, read_rows):
    monkeypatch.setattr(window, "READ_ROWS", read_rows)
    steps = np.r_[0:1000, 600:700]  # resumed from step 600
    attempts = np.arange(len(steps)) >= 1000

    (only,) = shown(Table(steps, 0, attempts, steps + 0.5 * attempts))

    assert only.first.steps.tolist() == only.first.values.tolist() == list(range(256))
    assert only.recent.steps.tolist() == list(range(444, 700))
    assert only.recent.values.tolist() == [*range(444, 600), *np.arange(600, 700) + 0.5]


def test_a_step_s_value_is_the_mean_of_all_its_repeats():
    steps = np.repeat(np.arange(200), 3)

    (only,) = shown(Table(steps, 0, 0, steps + np.tile([-1, 0, 1], 200), repeats=True))

    for points in (only.first, only.recent):
        assert points.values == pytest.approx(points.steps)
    assert (only.first.steps[0], only.recent.steps[-1]) == (0, 199)


def test_only_the_ends_are_read_and_only_when_something_has_changed():
    table, memo = Table(range(300_000), 0, 0, np.ones(300_000)), Memo()

    assert len(shown(table, memo, 299_999, status="running")) == 1
    assert table.values_read < 3 * window.WINDOW_ROWS
    assert shown(table, Memo(memo.dump()), 299_999, status="running") == []
    assert [each.live for each in shown(table, memo, status="running")] == [True]
    assert [each.live for each in shown(table, memo)] == [False]
