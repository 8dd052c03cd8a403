"""Finds a NUTS sampler whose trajectories are often cut off at the greatest depth allowed."""

import math

import numpy as np

from monitor_core.analysis import Work
from monitor_core.health import geometry, trees
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, for_each_sampler

KIND = "tree_depth"
RANK = 48
LANE = "slow"
_SHARE = 0.05
_ERRORS = 3
"""While more draws are to come, the share must be too high by so many standard errors."""
_CHAINS = 8


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    if not (found := (yield from trees.cut_off(sampler.draws, sampler.warmup))):
        return Report()
    (flags, limit), name = found, sampler.draws.name
    cut_off, count = flags.index.only(flags.values), len(flags.values)
    least = _SHARE * count
    if len(cut_off.step) >= least and not (yield from sampler.has_ended()):
        least = least + _ERRORS * math.sqrt(least) if count >= EARLY_DRAWS else math.inf
    if len(cut_off.step) < least:
        return Report()
    draws = sampler.parameters.sampled((yield from sampler.table()))
    chains = np.flatnonzero(np.isin(draws.chains, cut_off.chain))[:_CHAINS]
    obstacle = yield from geometry.obstacle(
        [draws.only(chains, slice(None))] if len(chains) else []
    )
    first, named = int(np.argmin(cut_off.step)), obstacle.evidence(sampler.draws.folder)
    shown = named[0] if named else Evidence(folder=flags.folder, leaf=flags.leaf)
    when = {"chain": int(cut_off.chain[first]), "step": int(cut_off.step[first])}
    finding = Finding(
        kind=KIND,
        title="tree depth",
        text=f"{len(cut_off.step):,} of {count:,} transitions of {name} reached the greatest tree "
        f"depth, {limit}.",
        advice=f"They were cut short, so the chains move slowly.{obstacle.text} {obstacle.advice}",
        series=name,
        leaf=sampler.draws.layout.leaves[obstacle.elements[0][0]].path if named else None,
        evidence=shown.model_copy(update=when),
        partner=named[1] if len(named) > 1 else None,
        shown_in="sampler" if len(named) > 1 else "leaf",
    )
    return Report(findings=[finding])
