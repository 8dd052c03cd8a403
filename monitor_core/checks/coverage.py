"""Says why a run cannot be called well when no other check has anything to judge.

Finite values alone prove little, so a green verdict needs a loss or a sampler's draws.
"""

from monitor_core.analysis.current import count_chains
from monitor_core.health import losses
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.nan_scan import is_a_gradient
from monitor_core.health.sampler import samplers

RANK = 0
LANE = "slow"


def check(run: RunView, memo: Memo) -> Reports:
    yet = " yet" if run.live else ""
    if not (every := list(run.series())):
        yield Report(unjudged=[f"It has no rows{yet}."])
        return
    drawn = {sampler.draws.name for sampler in (yield from samplers(run, memo))}
    drawn |= {each.name for each in run.current.with_role("draws") if each.is_particles}
    unknown = [
        each
        for each in every
        if each.description.draws is None
        and each.role in (None, "draws")
        and each.name not in drawn
    ]
    if run.current.with_role("warmup") and not drawn:
        yield Report(unjudged=[f"It has a warm-up, but no draws{yet}."])
    elif unknown and not drawn and not any(map(losses.among, every)):
        if any(map(is_a_gradient, every)):
            yield Report(unjudged=['It has no loss. Record it: mc.snapshot("loss", loss, step).'])
            return
        likeliest = max(unknown, key=lambda each: count_chains(each.chains))
        reason = (
            "No series is known to be a loss or a sampler's draws. A loss needs the word loss in "
            f"its name. For draws, call mc.describe({likeliest.name!r}, draws=True)."
        )
        yield Report(unjudged=[reason])
    elif not drawn and not any(
        each.description.draws is False or losses.among(each) for each in every
    ):
        yield Report(unjudged=["It has a sampler's statistics, but no draws."])
