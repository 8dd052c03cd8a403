"""``check`` and ``show``: read a run from a folder, a bucket or a server, once or until it ends."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from rich.text import Text

from monitor_client import connection
from monitor_client.reading import health
from monitor_client.reading.scalars import Scalar, Scalars
from monitor_client.reading.sources import Served
from monitor_core.analysis import tally
from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.media import Gallery
from monitor_core.analysis.rows import OutlineCache
from monitor_core.health.convergence import show_r_hat
from monitor_core.health.examination import Memo
from monitor_core.health.findings import ChainRow, ChainTable, Report
from monitor_core.protocol.media import summary
from monitor_core.store.files import Place
from monitor_core.store.reader import RunReader
from monitor_server.cli.terminal import AMBER, BAD, GOOD, STRONG, Terminal
from monitor_server.runs import summaries
from monitor_server.runs.summaries import RunDetail

HEALTHY, UNHEALTHY, UNKNOWN = range(3)
"""The exit codes of ``check``."""

_SCALARS = 100
_BARS = _MEDIA = 8
_SAMPLE_CHARS = 200
_AGAIN_SECONDS = 1.0
_PIPED_SECONDS = 10.0
_REST_PER_WORK = 3

_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.,-=+*#"
_NOT_FINITE = "!"
_LOGARITHMIC_RATIO = 100
_VALUE_COLUMNS = 11
_CHAIN_COLUMNS = 18
_FIGURES_COLUMNS = _VALUE_COLUMNS + len("     step 9,999,999 log")
_FEWEST_CELLS, _MOST_CELLS = 10, 20
_ALL = "; --all shows them"
_ERROR_CHARS = 400


@dataclass(frozen=True)
class _Reading:
    run: RunDetail
    report: Report

    @property
    def running(self) -> bool:
        return self.run.status == "running"

    @property
    def change_key(self) -> object:
        return self.run.status, self.report.verdict, [f.scope for f in self.report.findings]


class _Viewer:
    """Reads one run again and again, and keeps what the next reading can reuse."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._outlines = OutlineCache()
        self._memo, self._scalars = Memo(), Scalars()
        self._reader: RunReader | None = None

    def read(self, wait: bool) -> _Reading:
        """Without ``wait``, it takes what a server knows so far of a running run."""
        place = self._place
        if not isinstance(place, Served):
            reader = self._reader = RunReader(place, self._outlines)
            record = reader.record
            status = health.stored_status(place, record)
            rows = sum(each.rows for each in reader.series.values())
            known = {"status": status, "rows": rows}
            known |= record.model_dump(include={"error", "stop_reason"})
            run = RunDetail.model_validate(dict(summaries.of_record(place.run_id, record)) | known)
            return _Reading(run, health.stored_report(reader, status, self._memo))
        run = _detail(place)
        report = health.served_report(place, wait=wait or run.status != "running")
        # It may have ended while it was examined, and the report be of either side of that.
        return _Reading(run, report) if _detail(place).status == run.status else self.read(wait)

    def lines(
        self, terminal: Terminal, reading: _Reading, everything: bool, room: int | None
    ) -> list[Text]:
        """With ``room``, the scalars give way until the rest fits in so many lines."""
        above = [*_heading_lines(terminal, reading.run)]
        above += _bar_lines(terminal, reading.run, sys.maxsize if everything else _BARS)
        figures = [*_diagnostic_lines(terminal, reading.report)]
        for table in reading.report.chain_tables:
            figures += _chain_lines(terminal, table, sys.maxsize if everything else _BARS)
        verdict = [*_health_lines(terminal, reading.report, reading.running)]
        most = room or (sys.maxsize if everything else _SCALARS)
        reader = self._reader or RunReader(self._place, self._outlines)
        leaves = list(tally.scalars(reader.current))
        shown = list(self._scalars.read(leaves[:most]))
        samples = [*_media_lines(terminal, reader.current, everything)]
        while True:
            scalars = _scalar_lines(terminal, shown, len(leaves) - len(shown), room is None)
            lines = _joined(above, scalars, samples, figures, verdict)
            if room is None or len(lines) <= room or not (shown or samples):
                return lines[:room]
            (samples or shown).pop()


def check(place: Place, strict: bool = False) -> int:
    reading, terminal = _Viewer(place).read(wait=True), Terminal()
    lines = _joined(
        _heading_lines(terminal, reading.run),
        _health_lines(terminal, reading.report, reading.running),
    )
    with suppress(BrokenPipeError):  # the verdict stands though nobody reads it
        terminal.print_lines(lines)
    verdict = reading.report.verdict
    if (
        verdict == "problems"
        or (strict and verdict == "warnings")
        or reading.run.status == "failed"
    ):
        return UNHEALTHY
    return UNKNOWN if verdict == "not_judged" else HEALTHY


def show(place: Place, follow: bool, everything: bool) -> None:
    viewer, terminal = _Viewer(place), Terminal()
    reading = viewer.read(wait=not follow)
    if follow and reading.running:
        with terminal.redrawing() as draw:
            reading = _follow(viewer, terminal, draw, reading, everything)
            draw(viewer.lines(terminal, reading, everything, None))
    else:
        terminal.print_lines(viewer.lines(terminal, reading, everything, None))


def _follow(
    viewer: _Viewer,
    terminal: Terminal,
    draw: Callable[[list[Text]], None],
    reading: _Reading,
    everything: bool,
) -> _Reading:
    """Until the run ends. A pipe gets a new status or verdict at once, and other changes seldom."""
    change_key, drawn_at, rest_seconds = None, 0.0, _AGAIN_SECONDS
    while reading.running:
        started = time.monotonic()
        try:
            room = max(terminal.height - 1, 1) if terminal.is_terminal else None
            if room or reading.change_key != change_key or started > drawn_at + _PIPED_SECONDS:
                draw(viewer.lines(terminal, reading, everything, room))
                change_key, drawn_at = reading.change_key, started
            time.sleep(rest_seconds)
            reading = viewer.read(wait=False)
            work = time.monotonic() - started - rest_seconds
            rest_seconds = max(_AGAIN_SECONDS, _REST_PER_WORK * work)
        except BrokenPipeError:
            raise
        except ConnectionError as error:
            draw(terminal.paragraph(str(error), "Waiting:", BAD))
            change_key = None
            time.sleep(_AGAIN_SECONDS)
    return reading


def _detail(place: Served) -> RunDetail:
    answer = connection.request(place.server, "GET", connection.run_path(place.run_id))
    return RunDetail.model_validate_json(answer)


def _joined(*parts: Iterable[Text]) -> list[Text]:
    """With an empty line between those that have any."""
    return [line for part in map(list, parts) if part for line in [Text(), *part]][1:]


def _heading_lines(terminal: Terminal, run: RunDetail) -> Iterator[Text]:
    yield from terminal.paragraph(f"({run.id})", run.name, STRONG)
    facts = [str(timedelta(seconds=round(min(max(run.updated - run.started, 0), 1e9))))]
    facts += [_plural(run.rows, "row"), *[f"{run.dropped:,} dropped"] * bool(run.dropped)]
    style = BAD if run.status in ("failed", "lost") else ""
    yield from terminal.paragraph("".join(f" · {fact}" for fact in facts), run.status, style)
    for problem in filter(None, [run.trouble, run.stop_reason, run.error]):
        yield from terminal.paragraph(" ".join(problem[:_ERROR_CHARS].split()))


def _bar_lines(terminal: Terminal, run: RunDetail, most: int) -> Iterator[Text]:
    going_first = sorted(run.progress.items(), key=lambda pair: pair[1].done == pair[1].total)
    names, cells = _shares(terminal, list(run.progress))
    for name, bar in going_first[:most]:
        figures = f"{bar.done:>{_VALUE_COLUMNS},}"
        if bar.total is not None:
            share = min(bar.done / bar.total, 1) if bar.total else 1
            percent, meter = f"{math.floor(100 * share)}%", "█" * int(share * cells)
            figures = f"{percent:>{_VALUE_COLUMNS}}  {meter:░<{cells}}  {bar.done:,}/{bar.total:,}"
        yield from terminal.row(name, names, figures)
    if len(going_first) > most:
        yield from terminal.paragraph(f"and {_plural(len(going_first) - most, 'more bar')}{_ALL}")


def _scalar_lines(
    terminal: Terminal, shown: Sequence[Scalar], left_out: int, roomy: bool
) -> Iterator[Text]:
    names, cells = _shares(terminal, [scalar.name for scalar in shown])
    blocks = _BLOCKS if terminal.can_encode(_BLOCKS) else _PLAIN_BLOCKS
    for scalar in shown:
        line, logarithmic = _sparkline(scalar, cells, blocks)
        figures = f"{_number(scalar.last):>{_VALUE_COLUMNS}}  {line}  step {scalar.step:,}"
        yield from terminal.row(scalar.name, names, figures + " log" * logarithmic)
    if left_out:
        yield from terminal.paragraph(f"and {_plural(left_out, 'more scalar')}{_ALL * roomy}")
    if any(scalar.chains > 1 for scalar in shown):
        yield from terminal.paragraph("A value of several chains is the mean of theirs.")


def _media_lines(terminal: Terminal, run: CurrentRun, everything: bool) -> Iterator[Text]:
    """The newest row of each text, table, image and video."""
    names = {each.name: None for each in run.values() if any(x.kind for x in each.layout.leaves)}
    latest = filter(None, map(run.latest, names))
    found = [(each, at) for each in latest for at, x in enumerate(each.layout.leaves) if x.kind]
    for series, at in found if everything else found[:_MEDIA]:
        gallery = Gallery.of(series, at, int(series.tracks.chain.min(initial=2**31 - 1)))
        if not len(gallery.steps):
            continue
        leaf, value = gallery.read(series, -1)
        text = summary(leaf, value.item()) if leaf.is_string else f"{leaf.kind} {list(leaf.shape)}"
        if len(text) > _SAMPLE_CHARS and not everything:
            text = f"{text[:_SAMPLE_CHARS]}…"
        name = "/".join(filter(None, [series.name, leaf.path]))
        yield from terminal.paragraph(text, f"{name}, step {gallery.steps[-1]:,}:", STRONG)
    if len(found) > _MEDIA and not everything:
        yield from terminal.paragraph(f"and {len(found) - _MEDIA:,} more like these{_ALL}")


def _diagnostic_lines(terminal: Terminal, report: Report) -> Iterator[Text]:
    for each in report.diagnostics:
        size = f"{_plural(each.chains, 'chain')} × {_plural(each.draws, 'draw')}"
        yield from terminal.paragraph(size, f"{each.series}:", STRONG)
        for label, worst in [
            ("highest R-hat", each.r_hat),
            ("lowest bulk ESS", each.ess_bulk),
            ("lowest tail ESS", each.ess_tail),
        ]:
            if worst:
                figure = show_r_hat(worst.value) if worst is each.r_hat else _ess(worst.value)
                yield terminal.clipped(f"  {label:<16}{figure:>10}  {worst.name}")


def _chain_lines(terminal: Terminal, table: ChainTable, most: int) -> Iterator[Text]:
    shown: dict[str, Callable[[ChainRow], str | float | None]] = {
        "iterations": lambda x: f"{x.iterations:,}",
        "step size": lambda x: x.step_size and f"{x.step_size:.3g}",
        "gradients/draw": lambda x: x.gradients and f"{x.gradients:,.1f}",
        "ms/draw": lambda x: x.seconds and f"{1000 * x.seconds:,.3f}",
        "divergences": lambda x: None if x.divergences is None else f"{x.divergences:,}",
    }
    rows = table.rows[:most]
    columns = {title: cells for title, show in shown.items() if any(cells := list(map(show, rows)))}
    names = [row.name + " (warm-up)" * row.warming_up for row in rows]
    width = min(max(map(len, names)), _CHAIN_COLUMNS)
    yield from terminal.row("", width, "".join(f"  {title:>7}" for title in columns))
    for at, name in enumerate(names):
        texts = (f"  {own[at] or '-':>{max(len(title), 7)}}" for title, own in columns.items())
        yield from terminal.row(name, width, "".join(texts))
    if table.chains > len(rows):
        yield from terminal.paragraph(f"and {_plural(table.chains - len(rows), 'more chain')}")


def _health_lines(terminal: Terminal, report: Report, running: bool) -> Iterator[Text]:
    for finding in report.findings:
        text, *code = finding.text.split("\n", 1) if finding.file else [finding.text]
        if finding.severity == "warning":
            yield from terminal.paragraph(text, f"{finding.kind} (warning):", AMBER)
        else:
            yield from terminal.paragraph(text, f"{finding.kind}:", BAD)
        for part in (*code, finding.advice):
            yield from terminal.paragraph(part, indent=2)
        for each in finding.consequences:
            yield from terminal.paragraph(f"It led to {each.kind}: {each.text}", indent=2)
    judged = "; ".join(report.judged)
    if not report.complete:
        yield from terminal.paragraph("Checking the run's health…")
    elif report.verdict == "ok":
        lead = f"No {'other ' * bool(report.muted)}problems found{' so far' * running}."
        yield from terminal.paragraph(" ".join([*report.well, f"Judged: {judged}."]), lead, GOOD)
    elif report.verdict == "not_judged":
        checked = judged and f" Checked only: {judged}."
        yield from terminal.paragraph(health.why_not(report) + checked, "Not judged.", STRONG)
    muted = (
        " ".join(filter(None, [s.kind, s.leaf and f"of {s.leaf}", s.series and f"in {s.series}"]))
        for s in report.muted
    )
    asides = [
        *(report.unjudged if report.findings else ()),
        *(report.well if report.verdict == "warnings" else ()),
        *(outlook.text for outlook in report.outlooks),
        *report.notes,
        *[f"Muted: {'; '.join(muted)}."] * bool(report.muted),
    ]
    for aside in asides:
        yield from terminal.paragraph(aside)


def _shares(terminal: Terminal, names: list[str]) -> tuple[int, int]:
    """The columns of a name, and of a sparkline or a meter. Those give way to long names."""
    room = terminal.columns - _FIGURES_COLUMNS
    width = min(max([room - _MOST_CELLS, *map(len, names)]), room - _FEWEST_CELLS)
    return max(width, 0), max(room - width, _FEWEST_CELLS)


def _sparkline(scalar: Scalar, cells: int, blocks: str) -> tuple[str, bool]:
    """The mean in each stretch of steps, and whether the scale is logarithmic."""
    means = scalar.means(cells)
    with np.errstate(all="ignore"):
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
