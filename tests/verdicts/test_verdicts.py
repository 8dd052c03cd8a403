"""Judges each fit at a tenth of its bar, at half, and at its end.

``--thorough`` runs four seeds of every fit, and ``-s`` prints the counts. VERDICT_SEED moves them.
"""

import os
from collections import Counter

import jax
import numpy as np
import pytest

from monitor_core.protocol.records import Bar

from harness import memory, runs
from verdicts.fits import BROKEN, HEALTHY

SHARES = (0.1, 0.5, 1)
SEEDS = 4
QUICK = [
    *("metropolis", "hundreds_of_short_chains", "training", "four_starts_of_gradient_descent"),
    *("steps_too_small", "warm_up_left_in", "a_rate_that_jumps", "a_root_of_zero"),
]


def reports(name, seed):
    fit = (HEALTHY | BROKEN)[name](jax.random.key(seed + int(os.environ.get("VERDICT_SEED", 0))))
    series = jax.tree.map(np.asarray, fit.series)
    chains, total = jax.tree.leaves(series)[0].shape[:2]
    for share in SHARES:
        done = int(share * total)
        trees = {name: {p: x[:, :done] for p, x in tree.items()} for name, tree in series.items()}
        run = memory.run(
            *(runs.draws(t, name) for name, t in trees.items()), described=fit.described
        )
        bars = [Bar(name="bar", chain=c, done=done, total=total, rate=None) for c in range(chains)]
        yield memory.report(run, live=share < 1, bars={"bar": dict(enumerate(bars))})


@pytest.mark.parametrize("name", QUICK)
def test_a_healthy_fit_is_never_red_and_a_broken_one_ends_red(name):
    verdicts = [report.verdict for report in reports(name, 0)]

    assert "problems" not in verdicts if name in HEALTHY else verdicts[-1] == "problems"


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_no_broken_fit_ends_green_and_at_most_one_healthy_in_forty_is_ever_red():
    found = {
        (name, seed): list(reports(name, seed))
        for name in HEALTHY | BROKEN
        for seed in range(SEEDS)
    }

    for group, names in (("healthy", HEALTHY), ("broken", BROKEN)):
        for at, share in enumerate(SHARES):
            counts = Counter(own[at].verdict for (name, _), own in found.items() if name in names)
            print(f"{group} at {share:.0%}: {dict(counts)}")
    green = [key for key, own in found.items() if key[0] in BROKEN and own[-1].verdict == "ok"]
    red = [key for key, own in found.items() if key[0] in HEALTHY and any(r.findings for r in own)]
    assert green == []
    assert len(red) <= len(HEALTHY) * SEEDS // 40, red
