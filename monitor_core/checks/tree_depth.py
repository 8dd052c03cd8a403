"""Finds a NUTS sampler whose trajectories are often cut off at the greatest depth allowed."""

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, for_each_sampler

KIND = "tree_depth"
RANK = 75
LANE = "slow"
_SHARE = 0.05


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    draws, warmup = sampler.draws, sampler.warmup
    depths = yield from statistics.read(draws, statistics.TREE_DEPTH, warmup)
    read = depths or (yield from statistics.read(draws, statistics.LEAPFROG_STEPS, warmup))
    if not read or len(read.values) < (EARLY_DRAWS if sampler.run.live else 1):
        return Report()
    limits = yield from statistics.read(draws, (statistics.DEPTH_LIMIT,), warmup)
    limit = int(limits.values.max()) if limits else statistics.USUAL_DEPTH_LIMIT
    most = limit if depths else 2**limit - 1
    if read.values.max() > most:  # its limit is a higher one, or it is not NUTS
        return Report()
    cut_off = read.index.only(read.values == most)
    if len(cut_off.step) < _SHARE * len(read.values):
        return Report()
    first = int(np.argmin(cut_off.step))
    evidence = Evidence(
        folder=read.folder,
        leaf=read.leaf,
        chain=int(cut_off.chain[first]),
        step=int(cut_off.step[first]),
    )
    finding = Finding(
        kind=KIND,
        title="tree depth",
        text=f"{len(cut_off.step):,} of {len(read.values):,} transitions of {draws.name} reached "
        f"the greatest tree depth, {limit}.",
        advice="They were cut short, so the chains move slowly. Reparametrise, adapt a dense mass "
        "matrix, or raise the greatest depth.",
        series=draws.name,
        evidence=evidence,
    )
    return Report(findings=[finding])
