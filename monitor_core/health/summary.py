"""Sums up each fit that has ended, for the terminal.

A finding is told when it arises, with the figures of that moment. This has those of the end.
"""

import math
from collections.abc import Iterator, Mapping
from posixpath import dirname

from monitor_core.analysis.current import CurrentRun
from monitor_core.health.convergence import show_r_hat
from monitor_core.health.findings import Report
from monitor_core.protocol.messages import FitSummary

_FINDINGS = 8


def ended(report: Report, run: CurrentRun) -> dict[str, int]:
    """By the name of their draws, the attempt of each fit to which no more are to come."""
    going = {each.series for each in report.outlooks}
    found = (run.latest(each.series) for each in report.diagnostics if each.series not in going)
    return {each.name: int(each.tracks.attempt.max()) for each in found if each}


def summaries(report: Report, attempts: Mapping[str, int]) -> Iterator[FitSummary]:
    """``attempts`` is what ``ended`` gives."""
    divergences = {table.series: table.divergences for table in report.chain_tables}
    for each in report.diagnostics:
        if (name := each.series) not in attempts:
            continue
        figures = [f"{each.chains:,} chain{'s' * (each.chains != 1)} of {each.draws:,} draws"]
        if (by_chain := divergences.get(name)) is not None:
            count = sum(by_chain.values())
            figures.append(f"{count:,} divergence{'s' * (count != 1)}")
        if each.r_hat:
            figures.append(f"highest R-hat {show_r_hat(each.r_hat.value)} ({each.r_hat.name})")
        if known := [one for one in (each.ess_bulk, each.ess_tail) if one]:
            lowest = min(known, key=lambda one: one.value)
            figures.append(f"lowest ESS {math.floor(lowest.value):,} ({lowest.name})")
        own = [one for one in report.findings if dirname(one.series or name) == dirname(name)]
        remarks = [f"{one.kind}: {one.text} {one.advice}" for one in own[:_FINDINGS]]
        remarks = remarks or [reason for reason in report.unjudged if name in reason]
        line = f"summary of {name}: {', '.join(figures)}.{' No finding.' * (not remarks)}"
        yield FitSummary(
            series=name, attempt=attempts[name], draws=each.draws, lines=(line, *remarks)
        )
