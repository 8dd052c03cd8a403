"""Follows each loss, and finds one that has risen far above its start or has lost its progress.

Each chain is held against its own beginning. So is a resumed run that does not go on from where it
was, since it may have another loss. An earlier rise then counts for as long as the loss stays high.
Where a return or a goal judges the run, a loss may rise as long as that improves.
"""

from functools import partial

from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.health import aims, curves, metrics
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.health.losses import Course
from monitor_core.health.metrics import Metric
from monitor_core.health.trends import figures

KIND = "blow_up"
RANK = 20
_WEIGHT_OF_A_TERM = 1e-3
"""It may count for this little in the whole loss, which will show any harm."""
_RISE_OF_A_RIVAL = 1e6
"""The loss of a critic grows with the square of the returns that it predicts."""


class _Judged(BaseModel):
    finding: Finding | None = None
    progress: float = 0.0
    """The most that a chain has made."""


def check(run: RunView, memo: Memo) -> Reports:
    every = metrics.of(run)
    losses = [each for each in every if each.is_loss]
    aimed_at = aims.aimed_at(run, every)
    spared: dict[int, bool] | None = None
    if losses and aimed_at and not any(each.is_loss for each in aimed_at):
        judged = yield from aims.judge(run, memo)
        spared = {
            c: each.outcome == "improved" for c, each in judged.items() if not each.has_failed
        }
    findings: list[Finding] = []
    progress: float | None = None
    for loss in sorted(losses, key=lambda each: not each.is_minimised):
        if any(each.kind == "return" for each in aimed_at):
            loss = loss._replace(kind="rival")
        unit = None if loss.is_minimised else progress
        key, version = f"course of {loss.series.folder} {loss.leaf}", loss.series.version
        work = partial(_judge, loss, unit, spared)
        found = yield from memo.recall(key, _Judged, (version, loss[3:6], unit, spared), work)
        if loss.is_minimised:
            progress = max(progress or 0.0, found.progress)
        findings += [found.finding] if found.finding else []
        yield Report(findings=findings)


def _judge(loss: Metric, unit: float | None, spared: dict[int, bool] | None) -> Work[_Judged]:
    """``unit`` is the progress of the training loss, if that is another.

    ``spared`` is given if the aim is no loss. It says of each chain whose aim has not failed
    whether that has improved.
    """
    found, harmed = _Judged(), []
    for chain, own in (yield from curves.read(loss)):
        courses = [Course.of(curve.values, curve.rows) for curve in own]
        found.progress = max(found.progress, *(course.progress for course in courses))
        latest, has_failed = courses[-1], spared is not None and chain not in spared
        risen = (each for each in courses if _is_harmed(each, latest, loss, unit, has_failed))
        if not (spared and spared.get(chain)) and (course := next(risen, None)):
            harmed.append(chain)
            found.finding = found.finding or _finding(
                loss, chain, own[-1].steps[-1], course, latest
            )
        yield
    if found.finding and len(harmed) > 1:
        found.finding.chains = harmed
        found.finding.text += f" In all, {len(harmed):,} chains have blown up."
    return found


def _is_harmed(
    course: Course, latest: Course, loss: Metric, unit: float | None, has_failed: bool
) -> bool:
    if loss.kind == "rival" and unit is None:
        return course.has_exploded(latest, _RISE_OF_A_RIVAL / (1000 if has_failed else 1))
    if loss.kind == "loss" and unit is None:
        # With no training loss to tell, a slow rise of a held-out one is taken for overfitting.
        return course.has_blown_up(latest) and not (loss.is_held_out and course.has_crept_up)
    weight = 1 if loss.kind == "loss" else _WEIGHT_OF_A_TERM
    return course.has_soared(latest, (unit or 0) / weight, is_a_term=loss.kind != "loss")


def _finding(loss: Metric, chain: int, step: int, course: Course, latest: Course) -> Finding:
    now, better = max(latest.now, latest.level), loss.verbs[0]
    worse = "has risen" if loss.sign > 0 else "has fallen"
    if course.has_progressed:
        top, best, end = figures(*(loss.sign * each for each in (course.top, course.best, now)))
        rise = f"{better} from {top} to {best}, and {worse} to {end}"
    else:
        first, end = figures(loss.sign * course.first, loss.sign * now)
        rise = f"{worse} from {first} to {end}"
    advice = "Lower the learning rate, or clip the gradients."
    if loss.sign < 0:
        advice += f' If lower is better, call mc.describe({loss.name!r}, goal="min").'
    elif not course.has_progressed and course.has_only_risen:
        advice = "Lower the learning rate, and check the sign of the update."
    return loss.finding(
        chain,
        int(step),
        positive=course.best > 0 and loss.sign > 0,
        kind=KIND,
        title="blowing up",
        text=loss.named(chain, f"{loss.name} {rise} by step {step:,}."),
        advice=advice,
    )
