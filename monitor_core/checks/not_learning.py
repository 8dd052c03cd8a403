"""Finds that what the run aims at is no better than it began, or else says how it has improved."""

from monitor_core.health import aims, layers, metrics
from monitor_core.health.aims import Judgement
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.health.losses import FEWEST_ROWS

KIND, RANK, LANE = "not_learning", 25, "slow"
_NAMED = 3
_CREEPING = 2e-5
"""An update ratio. About 1e-3 is usual."""


def check(run: RunView, memo: Memo) -> Reports:
    judged = yield from aims.judge(run, memo)
    if not judged:
        if chosen := aims.aimed_at(run, metrics.of(run)):
            yield Report(unjudged=[f"{chosen[0].name} has fewer than {FEWEST_ROWS} finite values."])
    elif failed := {chain: each for chain, each in judged.items() if each.has_failed}:
        yield Report(findings=[_finding(run, failed, len(judged))])
    elif doubtful := [(c, each) for c, each in judged.items() if each.outcome != "improved"]:
        chain, each = doubtful[0]
        reason = each.doubt or "That is too little, or too noisy, to tell whether it learns."
        yield Report(unjudged=[f"{each.by.metric.named(chain, _course(each))} {reason}"])
    else:
        least = min(judged.values(), key=lambda each: each.by.trend.share)
        text = _course(least)
        if len(judged) > 1:
            text = f"All {len(judged):,} chains improved. In the one that gained least, {text}"
        yield Report(judged=[f"the course of {least.by.metric.name}"], well=[text])


def _course(judgement: Judgement) -> str:
    metric, trend = track = judgement.by
    name, (better, worse) = metric.name, metric.verbs
    start, end = track.figures(trend.start, trend.end)
    if judgement.outcome == "improved":
        return f"{name} {better} from {start} to {end}."
    (level,) = track.figures(trend.level)
    if judgement.classes:
        return f"{name} is at {level}, no better than guessing among {judgement.classes:,} classes."
    if trend.was_better and trend.has_peaked and trend.end > (trend.start + trend.best) / 2:
        start, best, end = track.figures(trend.start, trend.best, trend.end)
        return f"{name} {better} from {start} to {best}, and {worse} back to {end}."
    if trend.leap or (judgement.outcome == "unclear" and not trend.share):
        start, end = track.figures(trend.first, trend.end)
        return f"{name} began at {start}, and is at {end}."
    if trend.share > 0 and trend.end < trend.start:
        return f"{name} {better} only from {start} to {end}."
    if trend.level - trend.start > max(4 * trend.error, abs(trend.start) / 10):
        return f"{name} {worse} from {start} to {end}."
    if trend.error > abs(trend.level) / 300:  # a third digit would be noise
        level = f"{float(f'{metric.sign * trend.level:.2g}'):g}"
    return f"{name} stayed near {level}."


def _finding(run: RunView, failed: dict[int, Judgement], among: int) -> Finding:
    chain, first = next(iter(failed.items()))
    metric, trend = first.by
    told = [each.by.metric.named(c, _course(each)) for c, each in list(failed.items())[:_NAMED]]
    if len(failed) > _NAMED:
        told += [f"In all, {len(failed):,} of {among:,} chains did not learn."]
    if first.beside:
        start, end = first.beside.figures(first.beside.trend.start, first.beside.trend.end)
        loss = first.beside.metric
        told += [f"Meanwhile {loss.name} {loss.verbs[0]} from {start} to {end}."]
    elif trend.leap:
        told += [f"It leapt to {first.by.figures(trend.leap[1])[0]} at step {trend.leap[0]:,}."]
    return metric.finding(
        chain,
        trend.leap[0] if trend.leap else trend.first_step,
        until=trend.last_step,
        positive=bool(trend.leap and trend.best > 0 and metric.sign > 0),
        kind=KIND,
        title="not learning",
        text=" ".join(told),
        advice=_advice(run, chain, first),
        chains=list(failed),
    )


def _advice(run: RunView, chain: int, judgement: Judgement) -> str:
    metric, trend = judgement.by
    if judgement.beside:
        return (
            "What the loss learns does not carry over. Check that the labels belong to their "
            f"inputs, and that {metric.name} is computed with the latest weights. If so, lower the "
            "learning rate."
        )
    if trend.leap:
        return "Lower the learning rate."
    probed = [each for each in layers.read(run) if each.chain == chain]
    if probed and not any(each.recent("update_ratio").any() for each in probed):
        if not any(each.recent("grad_rms").any() for each in probed):
            return "No layer gets a gradient. Look for stop_gradient, argmax, or weights of 0."
        return "No weight changes. Check the learning rate, and that the step returns new weights."
    largest = max((each.recent("update_ratio").max() for each in probed), default=1)
    if largest < _CREEPING or (trend.share > 0 and not trend.is_settled):
        return "It moves too slowly. Raise the learning rate."
    if metric.kind == "return":
        return (
            "Check the sign of the policy's loss, the learning rate, and that the agent explores."
        )
    if not metric.is_loss and not metric.is_goal:
        return "Check the learning rate, and that the labels belong to their inputs."
    advice = (
        "Check the learning rate, that the updates are applied, and that the targets belong to "
    )
    advice += "their inputs."
    return advice if probed else f"{advice} mc.probe(step) shows what each layer does."
