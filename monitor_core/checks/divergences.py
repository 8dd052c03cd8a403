"""Finds transitions that diverged after the warm-up."""

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.health.findings import Report
from monitor_core.health.memo import Memo
from monitor_core.health.sampler import Sampler, for_each_sampler
from monitor_core.health.view import Reports, RunView

KIND = "divergences"
RANK = 40
LANE = "slow"


def check(run: RunView, memo: Memo) -> Reports:
    return for_each_sampler(run, memo, _judge)


def _judge(sampler: Sampler) -> Work[Report]:
    diverging = yield from statistics.read(sampler.draws, statistics.DIVERGING, sampler.warmup)
    if not diverging or not len(diverging.values):
        return Report()
    if not (count := int(np.count_nonzero(diverging.values))):
        return Report(judged=["divergences"])
    marked = diverging.index.only(diverging.values != 0)
    first = int(np.argmin(marked.step))
    chain, step = int(marked.chain[first]), int(marked.step[first])
    among = f"{len(diverging.values):,}{' evenly spaced' if diverging.thinned else ''} transitions"
    finding = sampler.finding(
        kind=KIND,
        title=f"{count:,} divergence{'s' if count > 1 else ''}",
        text=f"{count:,} of {among} of {sampler.draws.name} diverged, the first at step {step:,} "
        f"of chain {chain}.",
        advice="See where they gather in the pair plot. Reparametrise, or raise the target "
        "acceptance rate.",
        evidence={"chain": chain, "step": step},
    )
    return Report(findings=[finding])
