"""Finds a chain in which nothing moved for a long stretch."""

from monitor_core.health.findings import Report
from monitor_core.health.mixing import Mixing
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, with_mixing

KIND = "stuck"
RANK = 30
LANE = "slow"
_DRAWS = 50
_SHARE_OF_THE_CHAIN = 0.1
_MISSED_MOVES = 20
"""A sampler that accepts few proposals often rests for long, but seldom for this many moves."""
_FEWEST_MOVES = 0.01


@with_mixing
def check(sampler: Sampler, found: Mixing) -> Report:
    still = found.standstill
    if not still or still.draws < max(_DRAWS, _SHARE_OF_THE_CHAIN * found.draws):
        return Report()
    usual = _FEWEST_MOVES < still.usual_moves < _MISSED_MOVES / still.draws
    if usual or (sampler.run.live and found.draws < EARLY_DRAWS):
        return Report()
    worst = found.worst.get("ess")
    shown = {"leaf": worst.leaf, "element": worst.element} if worst else {}
    lanes = sampler.draws.lanes
    who = f"Lane {lanes.name(still.chain)}" if lanes else f"Chain {still.chain}"
    finding = sampler.finding(
        kind=KIND,
        title="stuck chain",
        text=f"{who} of {sampler.draws.name} did not move from step {still.step:,} "
        f"to {still.until:,}.",
        advice="Every proposal was rejected. Lower the step size, or reparametrise.",
        evidence=shown | {"chain": still.chain, "step": still.step, "until": still.until},
    )
    return Report(findings=[finding])
