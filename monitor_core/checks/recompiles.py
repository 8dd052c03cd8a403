"""Finds a function that is compiled again and again.

A smaller last batch, or a few buckets of lengths, need a compilation each and then no more. So
there must be many, for the loop's length, or they must go on for as long as it does.
"""

from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.health.pace import by_time, since
from monitor_core.protocol.system import Loop, Recompiled

KIND = "recompiles"
RANK = 82
_LEAST_SHARE = 0.05  # of the run's time
_SOME, _MANY, _TOO_MANY = 10, 20, 40


def check(run: RunView, memo: Memo) -> Reports:
    loop = run.loop
    if not (found := [each for each in loop.recompiled if _is_again_and_again(each, loop, run)]):
        return
    worst, others = found[0], ", ".join(each.function for each in found[1:])
    steps = f" in {loop.steps + 1:,} steps" if loop.steps else ""
    text = (
        f"{worst.function} was compiled {worst.count:,} times{steps}{since(worst.step)}, which "
        f"took {worst.seconds:,.1f} s of {loop.seconds:,.1f} s."
    )
    text += f" The last time, {worst.changed}." if worst.changed else ""
    text += f" So was {others}." if others else ""
    finding = Finding(
        kind=KIND,
        severity="warning",
        title="recompiles",
        text=text,
        advice=_advice(worst.changed),
        **by_time(run, worst.step),
    )
    yield Report(findings=[finding])


def _is_again_and_again(function: Recompiled, loop: Loop, run: RunView) -> bool:
    if function.seconds < _LEAST_SHARE * loop.seconds:
        return False
    goes_on = function.late >= function.count / 4
    if function.count < _MANY:  # a live run may still be meeting its buckets
        is_often = 0 < loop.steps <= 5 * function.count
        return function.count >= _SOME and (goes_on or is_often) and not run.live
    return goes_on or function.count >= min(_TOO_MANY, loop.steps / 10)


def _advice(changed: str) -> str:
    if "]" in changed.partition(" went from ")[2]:
        return "Pad it to one shape, or to a few."
    if changed:
        return "Pass what changes as an array, and not as a static argument."
    return (
        "Call jax.jit once, outside the loop, and keep shapes and static arguments the same. "
        "Around a step, mc.probe or mc.buffered says which argument changes."
    )
