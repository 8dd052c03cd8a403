"""Says, for each chain, whether what the run aims at has improved.

The aim is the scalar given to ``describe(goal=)``, or else a return, or else the whole loss with
the scores beside it. The losses of RL and of GANs are never the aim, since they may rise.
"""

import math
from typing import NamedTuple

from monitor_core.analysis import Work, goals
from monitor_core.analysis.current import AMBIGUOUS
from monitor_core.health import metrics, trends
from monitor_core.health.examination import Memo, RunView
from monitor_core.health.metrics import Metric
from monitor_core.health.trends import Outcome, Trend

_MOST_METRICS = 16
_FEWEST_ROWS, _FEWEST_STEPS = 8, 100
"""A run with fewer may have been only a trial."""
_LIVE_ROWS, _LIVE_STEPS = 20, 2000
"""Many a loss rests on a plateau at first. A return may do so for most of the run."""
_RELAPSE, _COLLAPSE = 0.5, 0.85
"""Of its best gain. Having lost the first, it is not green; the second, no better than it began."""
_HIGH_SCORE = 0.8
_OF_SAMPLERS_TOO = goals.LIKELIHOODS - {"elbo"} | {"acc"}
_GIVEN_BACK, _RISEN = 0.15, 0.5
"""Overfitting costs so much of what was gained, or so much of the best loss."""
_CROSS_ENTROPIES = goals.word_set("loss losses cost nll xent xe ce bce crossentropy logloss")
_PERPLEXITIES = goals.word_set("perplexity ppl")
_USUAL_CLASSES = {*range(2, 33), 50, 64, 100, 128, 256, 1000}
_EXCESS_AT_FIRST = 0.7
"""The logits of a new network are about 1 in size, which costs half a nat over guessing."""
_EVEN = 0.03
"""A guess costs the same for every example, so its loss hardly varies from batch to batch."""


class Track(NamedTuple):
    metric: Metric
    trend: Trend

    def figures(self, *values: float) -> list[str]:
        """In the user's own sign."""
        return trends.figures(*(self.metric.sign * value for value in values))


class Judgement(NamedTuple):
    """Of one chain."""

    outcome: Outcome
    by: Track
    """The one that shows it."""
    doubt: str = ""
    """Why a flat one is no finding."""
    classes: int | None = None
    """If it is a cross-entropy, and that of guessing among so many."""
    beside: Track | None = None
    """The training loss, if that improved and ``by`` did not."""

    @property
    def has_failed(self) -> bool:
        return self.outcome == "flat" and not self.doubt

    @property
    def has_relapsed(self) -> bool:
        return _relapse(self.by) > _RELAPSE


def aimed_at(run: RunView, every: list[Metric]) -> list[Metric]:
    """The foremost first. A sampler's accuracy or likelihood is no aim."""
    if _has_a_sampler(run):
        every = [each for each in every if each.is_loss or each.is_goal]
    elif not any(each.is_loss or each.is_held_out for each in every):
        every = [each for each in every if each.is_goal or each.measure not in _OF_SAMPLERS_TOO]
    own = [each for each in every if not each.is_record]
    choices = [[each for each in own if each.is_goal], [e for e in own if e.kind == "return"]]
    if any(each.kind == "rival" for each in own):
        choices += [[each for each in own if each.kind == "score"]]
    else:
        choices += [[each for each in own if each.kind != "term"], own, every]
    return foremost(next(filter(None, choices), []))


def foremost(chosen: list[Metric]) -> list[Metric]:
    return sorted(chosen, key=_standing)[:_MOST_METRICS]


def _has_a_sampler(run: RunView) -> bool:
    draws = run.current.with_role("draws")
    return any(not (each.is_particles or each.name.endswith(AMBIGUOUS)) for each in draws)


def _standing(metric: Metric) -> tuple[bool, ...]:
    is_named = metric.measure in ("loss", "return", "returns")
    return metric.kind not in ("loss", "return"), not is_named, not metric.is_held_out


def tracks(chosen: list[Metric], memo: Memo) -> Work[dict[int, list[Track]]]:
    """By chain."""
    found: dict[int, list[Track]] = {}
    for metric in chosen:
        for chain, trend in (yield from trends.of(metric, memo)).items():
            found.setdefault(chain, []).append(Track(metric, trend))
    return dict(sorted(found.items()))


def judge(run: RunView, memo: Memo) -> Work[dict[int, Judgement]]:
    """By chain. A chain with too few rows has none."""
    every = metrics.of(run)
    chosen = aimed_at(run, every)
    if any(each.is_goal and each.is_held_out for each in chosen):  # it may have overfitted
        chosen += [each for each in every if each.is_minimised and each not in chosen][:1]
    # Either side of a last layer may be its output, and one logit serves two classes.
    classes = {
        max(size, 2)
        for series in run.series()
        for layer in series.description.layers or ()
        for size in layer.shape
        if layer.last
    }
    found = {}
    for chain, own in (yield from tracks(chosen, memo)).items():
        judgement = _judge(own, classes)
        losses = [e for e in own if e.metric.is_minimised and not judgement.by.metric.is_goal]
        relapsed = max([judgement.by, *losses], key=_relapse)
        if judgement.outcome != "flat" and _relapse(relapsed) > _RELAPSE:
            judgement = Judgement("flat" if _relapse(relapsed) > _COLLAPSE else "unclear", relapsed)
        if judgement.outcome == "flat":
            judgement = judgement._replace(doubt=_doubt(run, chain, judgement, own))
        found[chain] = judgement
    return found


def _judge(own: list[Track], classes: set[int]) -> Judgement:
    training = next((each for each in own if each.metric.is_minimised), None)
    learnt = training if training and training.trend.outcome == "improved" else None
    if named := [each for each in own if each.metric.is_goal]:
        judged = [_alone(each, classes, learnt) for each in named]
        return min(judged, key=lambda each: ["flat", "unclear", "improved"].index(each.outcome))
    first = _alone(training or own[0], classes, None)
    leap = first.by.trend.leap
    if first.by.metric.kind == "loss" and (first.outcome == "flat" or (leap and not learnt)):
        # The best guess without the input also moves a score, or a loss with less noise, a little.
        is_plain = not (first.classes or leap)
        proofs = [each for each in own if each.metric.kind == "loss" and is_plain]
        proofs += [each for each in own if each.metric.kind == "score" and each.trend.share > 0.5]
        own = proofs
    elif training and training.trend.share:
        # What was measured before the training loss fell should have improved with it.
        for kind in ("score", "loss"):
            others = [e for e in own if e.metric.kind == kind and not e.metric.is_minimised]
            if others and all(_was_left_behind(each, training) for each in others):
                return first if first.classes else Judgement("flat", others[0], beside=training)
        if leap:  # the others may have been measured first when it was high
            return first
    for outcome in ("improved", "unclear"):
        better = (each for each in own if _alone(each, classes, None).outcome == outcome)
        if (track := next(better, None)) and (outcome == "improved" or first.outcome != "flat"):
            return Judgement(outcome, track)
        if track and track.metric.kind == "return":
            return Judgement("unclear", track)
    return first


def _alone(track: Track, classes: set[int], learnt: Track | None) -> Judgement:
    if count := _guessing(track, classes):
        return Judgement("flat", track, classes=count)
    if track.trend.outcome == "flat" and track.metric.is_held_out:
        if has_overfitted(track, learnt) and track.trend.was_better:
            return Judgement("unclear", track)
        return Judgement("flat", track, beside=learnt)
    return Judgement(track.trend.outcome, track)


def _was_left_behind(track: Track, training: Track) -> bool:
    metric, trend = track
    return (
        trend.outcome == "flat"
        and not trend.was_better
        and trend.first_step < training.trend.half_step
        and trend.level != 0  # an exact match may come long after the loss has fallen
        and not _is_high(track)
        and not (metric.is_loss and has_overfitted(track, training))
    )


def training_for(held_out: Track, among: list[Track]) -> Track | None:
    losses = [each for each in among if each.metric.is_minimised]
    return min(losses, key=lambda e: e.metric.measure != held_out.metric.measure, default=None)


def has_overfitted(track: Track, training: Track | None, lenient: bool = False) -> bool:
    """Whether a held-out metric has worsened since its best, while the training loss has not."""
    metric, trend = track
    start, lost = trend.start, trend.level - trend.best
    if not trend.has_peaked or trend.rows < _FEWEST_ROWS / 2:
        return False
    if training:
        own = training.trend
        has_risen = own.has_peaked and own.level - own.best > (own.start - own.best) / 20
        if own.outcome != "improved" or has_risen:
            return False
        if training.metric.measure == metric.measure:  # it may have been measured only later
            start = max(start, own.start)
    elif not trend.was_better:
        return False
    if not metric.is_loss:
        return trend.was_better and lost > max(_GIVEN_BACK * (start - trend.best), 0.05 * -start)
    has_a_gap = training is None or trend.level > 2 * training.trend.level
    risen = (1 + lenient) * _RISEN * (1 if lost > start / 30 else 4)
    if has_a_gap and 0 < risen * trend.best < lost and lost > start / 1000:
        return True
    return lost > (1 + lenient) * _GIVEN_BACK * max(start - trend.best, abs(trend.best) / 4)


def _relapse(track: Track) -> float:
    """The share of its best gain that it has lost. A held-out loss does so by overfitting."""
    metric, trend = track
    if not (trend.was_better and trend.has_peaked) or (metric.is_loss and metric.is_held_out):
        return 0.0
    return (trend.level - trend.best) / (trend.start - trend.best)


def _is_high(track: Track) -> bool:
    """Whether it is a score such as an accuracy, and near its best."""
    score = -track.trend.level
    is_a_share = track.metric.measure in goals.SCORES or "success" in track.metric.measure
    return is_a_share and (_HIGH_SCORE <= score <= 1 or 100 * _HIGH_SCORE <= score <= 100)


def _guessing(track: Track, classes: set[int]) -> int | None:
    """A classifier that ignores its input comes to rest at the logarithm of its classes."""
    metric, trend = track
    start, level, error = trend.start, trend.level, 3 * trend.error
    if metric.measure in _PERPLEXITIES and min(start, level) > 0:
        start, level, error = math.log(start), math.log(level), error / level
    elif metric.measure not in _CROSS_ENTROPIES:
        return None
    if not (trend.is_settled and metric.sign > 0 and 0.5 < level < 15 and error < 0.03 * level):
        return None
    # The more that is known of its start and its classes, the less a match is down to luck.
    counts, below, above = classes or {10}, 0.002, 0.005
    if start - level < _EXCESS_AT_FIRST * min(level, 1):
        if trend.noise > _EVEN * trend.level:
            return None
        may_be_any = trend.at_once and start - level < start / 5
        counts = classes or (_USUAL_CLASSES if may_be_any else {2, 10})
        below, above = 0.005, 0.015
    elif start > 3 * level and trend.at_once:  # it may have exploded before its first row
        counts, above = classes or {2, 10}, 0.1
    excesses = {count: level / math.log(count) - 1 for count in counts}
    near = [n for n in counts if -below - error / level <= excesses[n] <= above + error / level]
    return min(near, key=lambda count: (count != 10, abs(excesses[count])), default=None)


def _doubt(run: RunView, chain: int, judgement: Judgement, own: list[Track]) -> str:
    metric, trend = judgement.by
    steps = trend.last_step - trend.first_step
    begun = min(int(each.trend.first_step) for each in own)
    if begun > max(steps / 4, 2 * steps / trend.rows, 1) and not judgement.classes:
        return f"It began at step {begun:,}, so it may have been trained before."
    is_cross_entropy = metric.measure in _CROSS_ENTROPIES - {"loss", "losses", "cost", "nll"}
    is_low = is_cross_entropy and 0 < trend.level < math.log(2) / 2
    if (is_low or any(map(_is_high, own))) and not trend.was_better:
        return "It may have been trained before."
    if _has_a_sampler(run) and not metric.is_goal:
        return "It may be a sampler's."
    tracks = metric.series.tracks
    if trend.last_step < tracks.last_step[tracks.chain == chain][-1] and not metric.may_wait:
        return "Then it was no longer finite."
    has_stopped = trend.leap or (trend.share and trend.at_once)
    may_be_falling = trend.start - trend.level + 2 * trend.error > abs(trend.start) / 50
    is_brief = trend.rows < _FEWEST_ROWS or (metric.is_loss and may_be_falling and not has_stopped)
    # Its steps may be epochs, where those of a probe count the updates.
    probed = (each.tracks for each in run.series() if each.description.layers)
    updates = (int((each.last_step - each.first_step).max()) for each in probed)
    if is_brief and max([steps, *updates]) < _FEWEST_STEPS:
        return "It is too short to tell."
    bars = [bar for own in run.bars.values() for bar in own.values() if bar.total]
    done = min((bar.done / (bar.total or 1) for bar in bars), default=None)
    if run.status == "finished" or done == 1:
        return ""
    has_waited = metric.is_loss and trend.rows >= _LIVE_ROWS and steps >= _LIVE_STEPS
    return "" if has_waited and (done is None or done > 1 / 3) else "It is too early to tell."
