"""Finds a held-out loss or score that has worsened since its best, while training has not."""

from monitor_core.health import aims, metrics
from monitor_core.health.aims import Track
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report

KIND, RANK, LANE = "overfit", 26, "slow"
_STEADY = 0.03


def check(run: RunView, memo: Memo) -> Reports:
    every = metrics.of(run)
    own = [each for each in every if each.kind in ("loss", "score") and not each.is_record]
    for chain, tracks in (yield from aims.tracks(aims.foremost(own), memo)).items():
        held_out = [each for each in tracks if each.metric.is_held_out]
        scores = [each for each in held_out if not each.metric.is_loss and each.metric.sign < 0]
        # A classifier grows overconfident, so its loss creeps up while it gets as many right.
        lenient = bool(scores) and all(e.trend.level < e.trend.best * (1 - _STEADY) for e in scores)
        for track in held_out:
            training = aims.training_for(track, tracks)
            if aims.has_overfitted(track, training, lenient and not track.metric.is_goal):
                yield _report(chain, track, training)
                return


def _report(chain: int, track: Track, training: Track | None) -> Report:
    metric, trend = track
    best, end = track.figures(trend.best, trend.end)
    text = f"{metric.name} was best at step {trend.best_step:,}, and {metric.verbs[1]} from {best} "
    text += f"to {end} after it"
    if training:
        text += f", while {training.metric.name} reached {training.figures(training.trend.end)[0]}"
    advice = f"Keep the weights of step {trend.best_step:,}, or add data or weight decay."
    if training and not trend.was_better and trend.first_step < training.trend.half_step:
        advice = "It never improved. Check that the labels belong to their inputs. If so, lower "
        advice += "the learning rate, or add data."
    finding = metric.finding(
        chain,
        trend.best_step,
        until=trend.last_step,
        kind=KIND,
        severity="warning",
        title="overfitting",
        text=metric.named(chain, f"{text}."),
        advice=advice,
    )
    return Report(findings=[finding])
