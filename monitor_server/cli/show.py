"""``check`` and ``show``: read a run from a folder, a bucket or a server, once or until it ends."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from monitor_client import rest
from monitor_client.reading import health
from monitor_client.reading.sources import Served
from monitor_core.analysis import finish, tally
from monitor_core.analysis.current import CurrentSeries, count_chains, step_means
from monitor_core.analysis.outline import OutlineCache, look_up
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.health.findings import Report
from monitor_core.health.memo import Memo
from monitor_core.protocol.layout import FIRST_LEAF, STEP
from monitor_core.protocol.records import Array
from monitor_core.store.places import Place
from monitor_core.store.reader import RunReader
from monitor_server.cli import sections
from monitor_server.cli.screen import Screen
from monitor_server.cli.sections import Scalar
from monitor_server.runs import summaries
from monitor_server.runs.summaries import RunDetail

WELL, ILL, UNKNOWN = range(3)
"""The exit codes of ``check``."""

_SCALARS = 100
_BARS = 8
_AGAIN_SECONDS = 1.0
_PIPED_SECONDS = 10.0
_REST_PER_WORK = 3

_SAMPLED_ROWS = 4096
_ROWS_OF_A_CHAIN = 64


@dataclass(frozen=True)
class _Look:
    run: RunDetail
    report: Report

    @property
    def running(self) -> bool:
        return self.run.status == "running"

    @property
    def change_key(self) -> object:
        return self.run.status, self.report.verdict, [f.scope for f in self.report.findings]


class _Viewer:
    """Keeps what one look at a run can leave for the next."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._outlines = OutlineCache()
        self._memo, self._scalars = Memo(), Scalars()
        self._reader: RunReader | None = None

    def look(self, patient: bool) -> _Look:
        """Unless ``patient``, it takes what a server knows so far of a running run."""
        place = self._place
        if not isinstance(place, Served):
            reader = self._reader = RunReader(place, self._outlines)
            record = reader.record
            status = health.stored_status(place, record)
            rows = sum(each.rows for each in reader.series.values())
            known = {"status": status, "rows": rows}
            known |= record.model_dump(include={"error", "stop_reason"})
            run = RunDetail.model_validate(dict(summaries.of_record(place.run_id, record)) | known)
            return _Look(run, health.stored_report(reader, status, self._memo))
        run = _detail(place)
        report = health.served_report(place, wait=patient or run.status != "running")
        # It may have ended while it was examined, and the report be of either side of that.
        return _Look(run, report) if _detail(place).status == run.status else self.look(patient)

    def lines(self, screen: Screen, look: _Look, everything: bool, room: int | None) -> list[str]:
        """With ``room``, the scalars give way until the rest fits in so many lines."""
        above = [*sections.heading(screen, look.run)]
        above += sections.bars(screen, look.run, sys.maxsize if everything else _BARS)
        figures = [*sections.diagnostics(screen, look.report)]
        verdict = [*sections.health(screen, look.report, look.running)]
        most = room or (sys.maxsize if everything else _SCALARS)
        reader = self._reader or RunReader(self._place, self._outlines)
        leaves = list(tally.scalars(reader.current))
        shown = list(self._scalars.read(leaves[:most]))
        while True:
            scalars = sections.scalars(screen, shown, len(leaves) - len(shown), room is None)
            lines = _joined(above, scalars, figures, verdict)
            if room is None or len(lines) <= room or not shown:
                return lines[:room]
            shown.pop()


def check(place: Place) -> int:
    look, screen = _Viewer(place).look(patient=True), Screen()
    lines = _joined(
        sections.heading(screen, look.run), sections.health(screen, look.report, look.running)
    )
    with suppress(BrokenPipeError):  # the verdict stands though nobody reads it
        screen.draw(lines)
    if look.report.findings or look.run.status == "failed":
        return ILL
    return WELL if look.report.verdict == "ok" else UNKNOWN


def show(place: Place, follow: bool, everything: bool) -> None:
    viewer, screen = _Viewer(place), Screen()
    look = viewer.look(patient=not follow)
    if follow:
        look = _follow(viewer, screen, look, everything)
    screen.draw(viewer.lines(screen, look, everything, None))


def _follow(viewer: _Viewer, screen: Screen, look: _Look, everything: bool) -> _Look:
    """Until the run ends. A pipe gets a new status or verdict at once, and other news seldom."""
    drawn: list[str] = []
    change_key, drawn_at, rest_seconds = None, 0.0, _AGAIN_SECONDS
    while look.running:
        started = time.monotonic()
        try:
            if (
                screen.is_terminal
                or look.change_key != change_key
                or started > drawn_at + _PIPED_SECONDS
            ):
                room = screen.rows if screen.is_terminal else None
                if (lines := viewer.lines(screen, look, everything, room)) != drawn:
                    screen.draw(drawn := lines)
                change_key, drawn_at = look.change_key, started
            time.sleep(rest_seconds)
            look = viewer.look(patient=False)
            work = time.monotonic() - started - rest_seconds
            rest_seconds = max(_AGAIN_SECONDS, _REST_PER_WORK * work)
        except BrokenPipeError:
            raise
        except ConnectionError as error:
            if (lines := screen.paragraph(str(error), "Waiting:", "bad")) != drawn:
                screen.draw(drawn := lines)
            change_key = None
            time.sleep(_AGAIN_SECONDS)
    return look


def _detail(place: Served) -> RunDetail:
    answer = rest.request(place.server, "GET", rest.run_path(place.run_id))
    return RunDetail.model_validate_json(answer)


def _joined(*parts: Iterable[str]) -> list[str]:
    """With an empty line between those that have any."""
    return [line for part in map(list, parts) if part for line in ["", *part]][1:]


class Scalars:
    """For one run, asked of ever later moments. It reads each row's index once."""

    def __init__(self) -> None:
        self._timelines: dict[str, Timeline] = {}

    def read(self, leaves: list[tuple[str, CurrentSeries, int]]) -> Iterator[Scalar]:
        for name, series, at in leaves:
            most = max(_SAMPLED_ROWS, _ROWS_OF_A_CHAIN * count_chains(series.chains))
            timeline = self._timelines.setdefault(series.folder, Timeline(most=most))
            finish(timeline.scan_all(series.rows, series.cuts, series.repeats))
            sample, values = _by_step(series, at, timeline.index)
            ends, lasts = _by_step(series, at, _ends(series, timeline))
            if series.layout.leaves[at].dtype.startswith("complex"):
                name = f"Re {name}"
            yield Scalar(
                name=name,
                last=lasts[0].item() if len(lasts) == 1 else float(lasts.mean(dtype=float)),
                step=int(ends.step.max()),
                chains=len(lasts),
                steps=np.append(sample.step, ends.step),
                values=np.append(values, lasts).astype(float),
            )


def _by_step(series: CurrentSeries, leaf: int, index: RowIndex) -> tuple[RowIndex, Array]:
    values = series.rows.take(FIRST_LEAF + leaf, index.row).ravel().real
    return step_means(index, values) if series.repeats else (index, values)


def _ends(series: CurrentSeries, timeline: Timeline) -> RowIndex:
    """The rows of each chain's highest step."""
    tracks = series.tracks
    tracks = tracks.only(np.append(tracks.chain[1:] != tracks.chain[:-1], True))
    # A chain that a later attempt lacks has lost its end, and is no longer going.
    tracks = tracks.only(~series.cuts.replace(tracks.chain, tracks.attempt, tracks.last_step))
    if not len(tracks.chain):  # a sibling has taken over from some step on
        return timeline.index.only(slice(-1, None))
    if timeline.thinned:
        if (
            not series.repeats
            and (series.rows.take(STEP, tracks.end_row) == tracks.last_step).all()
        ):
            return RowIndex(tracks.chain, tracks.attempt, tracks.last_step, tracks.end_row)
        timeline = Timeline(since=int(tracks.last_step.min()))
        finish(timeline.scan_all(series.rows, series.cuts, series.repeats))
    places, going = look_up(tracks.chain, timeline.index.chain)
    return timeline.index.only(going & (timeline.index.step == tracks.last_step[places]))
