"""Writes each part of a run's display, as lines for a screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from monitor_client.reading.health import why_not
from monitor_core.health.findings import Report
from monitor_core.health.outlook import show_r_hat
from monitor_core.protocol.records import Array
from monitor_server.cli.screen import Screen, Tone
from monitor_server.runs.summaries import RunDetail

_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.,-=+*#"
_NOT_FINITE = "!"
_LOGARITHMIC_RATIO = 100
_VALUE_COLUMNS = 11
_FIGURES_COLUMNS = _VALUE_COLUMNS + len("     step 9,999,999 log")
_FEWEST_CELLS, _MOST_CELLS = 10, 20
_ALL = "; --all shows them"
_ERROR_CHARS = 400
_TONES: dict[str, Tone] = {"failed": "bad", "lost": "bad"}


@dataclass(frozen=True)
class Scalar:
    name: str
    last: int | float
    """Of several chains, the mean of theirs."""
    step: int
    chains: int
    steps: Array
    values: Array
    """With ``steps``, the current rows. Of a long series, evenly spaced ones and the last."""


def heading(screen: Screen, run: RunDetail) -> Iterator[str]:
    yield from screen.paragraph(f"({run.id})", run.name, "strong")
    facts = [str(timedelta(seconds=round(min(max(run.updated - run.started, 0), 1e9))))]
    facts += [_plural(run.rows, "row"), *[f"{run.dropped:,} dropped"] * bool(run.dropped)]
    tone = _TONES.get(run.status, "plain")
    yield from screen.paragraph("".join(f" · {fact}" for fact in facts), run.status, tone)
    for problem in filter(None, [run.trouble, run.stop_reason, run.error]):
        yield from screen.paragraph(" ".join(problem[:_ERROR_CHARS].split()))


def bars(screen: Screen, run: RunDetail, most: int) -> Iterator[str]:
    going_first = sorted(run.progress.items(), key=lambda pair: pair[1].done == pair[1].total)
    names, cells = _shares(screen, list(run.progress))
    for name, bar in going_first[:most]:
        figures = f"{bar.done:>{_VALUE_COLUMNS},}"
        if bar.total is not None:
            share = min(bar.done / bar.total, 1) if bar.total else 1
            percent, meter = f"{math.floor(100 * share)}%", "█" * int(share * cells)
            figures = f"{percent:>{_VALUE_COLUMNS}}  {meter:░<{cells}}  {bar.done:,}/{bar.total:,}"
        yield from screen.row(name, names, figures)
    if len(going_first) > most:
        yield from screen.paragraph(f"and {_plural(len(going_first) - most, 'more bar')}{_ALL}")


def scalars(screen: Screen, shown: Sequence[Scalar], left_out: int, roomy: bool) -> Iterator[str]:
    names, cells = _shares(screen, [scalar.name for scalar in shown])
    blocks = _BLOCKS if screen.takes(_BLOCKS) else _PLAIN_BLOCKS
    for scalar in shown:
        line, logarithmic = _sparkline(scalar, cells, blocks)
        figures = f"{_number(scalar.last):>{_VALUE_COLUMNS}}  {line}  step {scalar.step:,}"
        yield from screen.row(scalar.name, names, figures + " log" * logarithmic)
    if left_out:
        yield from screen.paragraph(f"and {_plural(left_out, 'more scalar')}{_ALL * roomy}")
    if any(scalar.chains > 1 for scalar in shown):
        yield from screen.paragraph("A value of several chains is the mean of theirs.")


def diagnostics(screen: Screen, report: Report) -> Iterator[str]:
    for each in report.diagnostics:
        size = f"{_plural(each.chains, 'chain')} × {_plural(each.draws, 'draw')}"
        yield from screen.paragraph(size, f"{each.series}:", "strong")
        for label, worst in [
            ("highest R-hat", each.r_hat),
            ("lowest bulk ESS", each.ess_bulk),
            ("lowest tail ESS", each.ess_tail),
        ]:
            if worst:
                figure = show_r_hat(worst.value) if worst is each.r_hat else _ess(worst.value)
                yield screen.line(f"  {label:<16}{figure:>10}  {worst.name}")


def health(screen: Screen, report: Report, running: bool) -> Iterator[str]:
    for finding in report.findings:
        text, *code = finding.text.split("\n", 1) if finding.file else [finding.text]
        yield from screen.paragraph(text, f"{finding.kind}:", "bad")
        for part in (*code, finding.advice):
            yield from screen.paragraph(part, indent=2)
    judged = "; ".join(report.judged)
    if not report.complete:
        yield from screen.paragraph("Checking the run's health…")
    elif report.verdict == "ok":
        lead = f"No {'other ' * bool(report.muted)}problems found{' so far' * running}."
        yield from screen.paragraph(f"Judged: {judged}.", lead, "well")
    elif report.verdict == "not_judged":
        checked = judged and f" Checked only: {judged}."
        yield from screen.paragraph(why_not(report) + checked, "Not judged.", "strong")
    muted = (
        " ".join(filter(None, [s.kind, s.leaf and f"of {s.leaf}", s.series and f"in {s.series}"]))
        for s in report.muted
    )
    asides = [
        *(report.unjudged if report.findings else ()),
        *(outlook.text for outlook in report.outlooks),
        *report.notes,
        *[f"Muted: {'; '.join(muted)}."] * bool(report.muted),
    ]
    for aside in asides:
        yield from screen.paragraph(aside)


def _shares(screen: Screen, names: list[str]) -> tuple[int, int]:
    """The columns of a name, and of a sparkline or a meter. Those give way to long names."""
    room = screen.columns - _FIGURES_COLUMNS
    width = min(max([room - _MOST_CELLS, *map(len, names)]), room - _FEWEST_CELLS)
    return max(width, 0), max(room - width, _FEWEST_CELLS)


def _sparkline(scalar: Scalar, cells: int, blocks: str) -> tuple[str, bool]:
    """The mean in each stretch of steps, and whether the scale is logarithmic."""
    steps, ranks = np.unique(scalar.steps, return_inverse=True)
    bins = ranks * min(cells, len(steps)) // len(steps)
    with np.errstate(all="ignore"):
        means = np.bincount(bins, scalar.values / np.bincount(bins)[bins])
        finite = np.isfinite(means)
        low, high = means[finite].min(initial=np.inf), means[finite].max(initial=-np.inf)
        if logarithmic := bool(0 < low < high / _LOGARITHMIC_RATIO):
            means, low, high = np.log(means), np.log(low), np.log(high)
        # Halves, since the difference of two floats can overflow. A mean of equal values may be
        # off in its last bits, which is no course.
        flat = np.isclose(low, high, rtol=1e-12, atol=0)
        heights = np.where(finite & ~flat, (means / 2 - low / 2) / (high / 2 - low / 2), 0)
    levels = np.rint(np.nan_to_num(heights) * (len(blocks) - 1)).astype(int)
    marks = (blocks[level] if ok else _NOT_FINITE for level, ok in zip(levels, finite, strict=True))
    return "".join(marks).ljust(cells), logarithmic


def _number(value: int | float) -> str:
    if isinstance(value, int) and abs(value) < 10**10:
        return str(int(value))
    return f"{value:.4g}".replace("nan", "NaN")


def _ess(value: float) -> str:
    return f"{math.floor(value):,}"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
