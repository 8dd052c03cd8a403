"""Says why a run cannot be called well when no other check has anything to judge.

Finite values alone prove little, so a green verdict needs an aim or a sampler's draws.
"""

from monitor_core.analysis import Work, tally
from monitor_core.analysis.current import CurrentSeries, count_chains
from monitor_core.health import aims, metrics
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.nan_scan import is_a_gradient
from monitor_core.health.sampler import Sampler, samplers

RANK = 0
LANE = "slow"


def check(run: RunView, memo: Memo) -> Reports:
    yet = " yet" if run.live else ""
    if not (every := list(run.series())):
        yield Report(unjudged=[f"It has no rows{yet}."])
        return
    drawn = {sampler.draws.name for sampler in (yield from samplers(run, memo))}
    drawn |= {each.name for each in run.current.with_role("draws") if each.is_particles}
    unknown = [e for e in every if e.description.draws is None and e.role in (None, "draws")]
    if run.current.with_role("warmup") and not drawn:
        yield Report(unjudged=[f"It has a warm-up, but no draws{yet}."])
    elif drawn or aims.aimed_at(run, metrics.of(run)):
        return
    elif unknown:
        yield Report(unjudged=[(yield from _what_to_say(run, memo, unknown))])
    elif not any(each.description.draws is False for each in every):
        yield Report(unjudged=["It has a sampler's statistics, but no draws."])


def _what_to_say(run: RunView, memo: Memo, unknown: list[CurrentSeries]) -> Work[str]:
    if rivals := [each.name for each in metrics.of(run) if each.kind == "rival"]:
        return (
            f"{rivals[0]} may rise while all is well. Record a return or a score, or name the "
            'scalar that shows progress: mc.describe(name, goal="min").'
        )
    record = 'It has no loss. Record it: mc.snapshot("loss", loss, step).'
    if any(is_a_gradient(each) and each.layout.leaves[0].size > 1 for each in unknown):
        return record
    scalars = [name for name, *_ in tally.scalars(run.current)]
    goal = f'call mc.describe({scalars[0]!r}, goal="min"), or "max".' if scalars else ""
    likeliest = max(unknown, key=lambda each: count_chains(each.chains))
    # It reads the whole series, so it waits for the end.
    descends = not run.live and (yield from Sampler(likeliest, run, memo).descends())
    if descends or any(is_a_gradient(each) or each.description.layers for each in unknown):
        return f"Nothing says which scalar it aims at. To say so, {goal}" if goal else record
    draws = f"For draws, call mc.describe({likeliest.name!r}, draws=True)."
    aim = f"For a scalar that it aims at, {goal} " if goal else ""
    return f"No series is known to be a loss or a sampler's draws. {aim}{draws}"
