import importlib
import re
import sys

import numpy as np
import pytest

from monitor_core import checks
from monitor_core.health import examination, mixing
from monitor_core.health.examination import Memo
from monitor_core.protocol.records import Description

from harness import memory, runs
from harness.memory import Table
from harness.processes import ROOT


def test_the_manual_s_new_finding_takes_one_file(tmp_path, monkeypatch):
    manual = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    (tmp_path / "new.py").write_text(re.search(r"(?s)A finding.*?```python(.*?)```", manual)[1])
    monkeypatch.setattr(checks, "__path__", [*checks.__path__, str(tmp_path)])
    monkeypatch.setattr(examination, "_modules", examination._modules.__wrapped__)
    importlib.invalidate_caches()
    soaring = runs.rows(range(9), np.geomspace(1, 1e9, 9), "loss")
    negative = runs.rows(range(2), np.array([1.0, -1.0]), "b_loss")

    found = memory.findings(soaring, runs.rows([0], np.array([np.nan]), "a_loss"), negative)

    del sys.modules[f"{checks.__name__}.new"]
    assert list(found) == ["non_finite", "blow_up", "negative_loss"]


def test_the_checks_of_a_sampler_share_one_pass_which_a_saved_memo_spares(monkeypatch):
    calls, judge = [], mixing.judge
    monkeypatch.setattr(mixing, "judge", lambda *given: calls.append(1) or judge(*given))
    draws = np.random.default_rng(0).normal(size=(2, 50, 3)) * [1, 1, 0]
    run, memo = memory.run(runs.draws({"a": draws})), Memo()

    first = memory.report(run, memo)

    assert [finding.kind for finding in first.findings][-1] == "ess"
    assert (memory.report(run, Memo(memo.dump())), len(calls)) == (first, 1)


@pytest.mark.parametrize(
    "saved", [b"junk", b"[]", b'{"scan of x": 1}', b'{"scan of x": ["None", "1"]}']
)
def test_a_damaged_memo_changes_nothing(saved):
    run = memory.run(runs.rows([0], np.array([np.nan])))

    assert memory.report(run, Memo(saved)).findings[0].kind == "non_finite"


def test_a_series_that_cannot_be_read_is_a_finding_but_an_outage_is_not():
    table = Table(range(9), 0, 0, np.ones(9), "posterior")

    def report(error):
        def read(*_):
            raise error

        table.read = read
        return memory.report(memory.current({"x": table.rows()}))

    assert [finding.kind for finding in report(ValueError()).findings] == ["unreadable"]
    with pytest.raises(ConnectionError):
        report(ConnectionError())


FALLING = runs.rows(range(50), np.geomspace(2, 0.01, 50), "loss")
NOISE = np.random.default_rng(0).normal(size=(4, 500))


@pytest.mark.parametrize(
    ("blocks", "described", "status", "why"),
    [
        ([], {}, "finished", "no rows"),
        ([FALLING], {}, "failed", "failed before its end"),
        ([FALLING], {}, "lost", "went silent"),
        ([runs.draws({"": NOISE}, "state")], {}, "finished", "describe('state', draws=True)"),
        ([runs.draws({"": NOISE}), FALLING], {"warmup": 500}, "finished", "ends at step 500"),
        ([runs.draws({"": NOISE}, "warmup_posterior")], {}, "stopped", "no draws"),
        ([runs.draws({"lp": NOISE}, "sample_stats")], {}, "finished", "no draws"),
        ([runs.draws({"": NOISE[:, :3]})], {}, "finished", "fewer than 4 draws"),
        ([runs.draws({"": 0 * NOISE[:, :9]})], {}, "finished", "draws that differ"),
        ([runs.draws({"": NOISE + 1j})], {}, "finished", "no real numbers"),
        ([runs.rows(range(500), 2 + NOISE[0] / 9, "loss")], {}, "running", "loss stayed near 2"),
    ],
)
def test_a_run_that_could_not_be_judged_says_why(blocks, described, status, why):
    run = memory.run(*blocks, described={"posterior": Description(**described)})

    report = memory.report(run, status=status)

    assert (report.verdict, why in " ".join(report.unjudged)) == ("not_judged", True)


def test_a_run_that_is_well_says_what_was_judged():
    run = memory.run(
        FALLING, runs.draws({"": NOISE}, "state"), described={"state": Description(draws=True)}
    )

    report = memory.report(run)

    judged = ["NaNs and infinities", "the course of loss", "R-hat and ESS of state (1 element)"]
    assert (report.verdict, report.judged) == ("ok", judged)


def test_a_muted_finding_goes_and_hides_no_other():
    values = {name: np.where(np.arange(9) < n, 1, np.nan) for name, n in (("a", 3), ("b", 5))}
    run, memo = memory.run(runs.rows(range(9), values), FALLING), Memo()

    (first,) = memory.report(run, memo).findings
    (second,) = memory.report(run, memo, muted={first.scope}).findings

    assert (first.leaf, second.leaf) == ("a", "b")
    assert memory.report(run, memo, muted={first.scope, second.scope}).verdict == "ok"
