"""A run's state as frames arrive and commits finish. It has no I/O and no clock."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from monitor_core.analysis.rows import Rows
from monitor_core.analysis.values import with_settings
from monitor_core.protocol import admission, limits
from monitor_core.protocol import frame as frames
from monitor_core.protocol.admission import Form, Forms
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import STEP, STRING_FORMAT, Columns
from monitor_core.protocol.messages import Controls, Hello, Origin, Process
from monitor_core.protocol.records import (
    HIGHEST_COUNT,
    Bar,
    Block,
    Cause,
    Description,
    Ending,
    FrameMetadata,
    RunUpdate,
    Series,
    since_pass,
)
from monitor_core.protocol.system import System
from monitor_core.store.record import (
    BarEntry,
    FrozenRun,
    RecordDumper,
    RunPatch,
    RunRecord,
    SeriesEntry,
    Status,
    WriterEntry,
)
from monitor_core.store.run import StoredRun

# A multi-host run ends as the worst of its processes does. None is one that has not ended.
_WORST_FIRST = ("failed", "stopped", None, "finished")


@dataclass(frozen=True)
class Pending:
    """The arguments of a commit, and what it will settle."""

    attributes: dict[str, Any]
    rows: dict[str, list[Columns]]
    trim: bool
    charges: dict[str, int]
    version: int


def first_record(hello: Hello) -> RunRecord:
    started = hello.origin.started
    return RunRecord(
        name=hello.name or hello.first_name or hello.run,
        config={},
        started=started,
        updated=started,
    )


class Ledger:
    """``record`` runs ahead of the disk by the rows in the tail."""

    def __init__(self, stored: StoredRun) -> None:
        self.stored = stored
        self.record = RunRecord.model_validate(stored.attributes)
        self.version = 0
        self.charges: dict[str, int] = {}
        """For each writer, what its unacknowledged frames take of its window."""
        self.urgent = False
        self.settled_version = 0
        self.exceeded: set[str] = set()
        """The limits that its writers have passed."""
        self._committed = stored.attributes["commit"]
        self._tails: dict[str, list[Columns]] = {}
        self._trim = False
        self._dumper = RecordDumper()
        self._forms = Forms()
        self._folders = {
            self._forms.add(stored.series[name].series, frozenset(entry.loose)): name
            for name, entry in self.record.commit.series.items()
        }

    @property
    def dirty(self) -> bool:
        return self.version != self.settled_version

    @property
    def open_controls(self) -> Controls:
        """What has been asked of the latest attempt, unless all its writers have ended."""
        writers = self.record.commit.newest.values()
        return next((entry.controls for entry in writers if not entry.ending), Controls())

    def acked(self, writer: str) -> int:
        return int(self._committed["writers"].get(writer, {"frame": 0})["frame"])

    def controls(self, writer: str) -> Controls:
        return self.record.commit.writers[writer].controls

    def admits(self, writer: str, number: int) -> bool:
        """Whether the writer's window lets it start this frame. One sent again takes no room."""
        known = number <= self.record.commit.writers[writer].frame
        return known or self.charges.get(writer, 0) < limits.WINDOW_BYTES

    def knows_job_of(self, hello: Hello) -> bool:
        return hello.writer in self.record.commit.writers or bool(self._job(hello.origin.process))

    def shuts_out(self, hello: Hello) -> bool:
        """Whether a later job has taken over the run of one that is still alive."""
        entry = self.record.commit.writers[hello.writer]
        return hello.by_id and hello.live and not (entry.ending or self._is_newest(hello.writer))

    def rows(self, folder: str) -> Rows:
        tail = tuple(self._tails.get(folder, ()))
        entry = self.record.commit.series[folder]
        committed = entry.rows - sum(len(part[STEP]) for part in tail)
        return Rows(self.stored.series[folder], committed, tail, entry.rows, entry.repeats)

    def add_writer(self, hello: Hello) -> None:
        record, writers, origin = self.record, self.record.commit.writers, hello.origin
        if hello.writer in writers:
            return
        if peers := self._job(origin.process):
            attempt, controls = peers[0].attempt, peers[0].controls
        else:
            # The first attempt is 0 even if its spool is sent after the run was resumed.
            latest = self.record.commit.last_attempt
            resumes = hello.resumed or (hello.by_id and bool(writers))
            attempt, controls = latest + 1 if resumes else 0, Controls()
        # A thousand processes must not put a thousand configs in the record.
        kept = origin.model_copy(update={"config": None}) if peers else origin
        logged = peers[0].logged_before if peers else record.commit.logged * resumes
        writers[hello.writer] = WriterEntry(
            attempt=attempt, origin=kept, controls=controls, logged_before=logged
        )
        newest = self._is_newest(hello.writer)
        is_primary = newest and all(_index(peer.origin) > _index(origin) for peer in peers)
        record.started = min(record.started, origin.started)
        if hello.name and (is_primary or record.name == hello.run):
            record.name = hello.name
        if origin.config is not None and (is_primary or not record.config):
            record.config = with_settings(record.commit.added_config, origin.config)
        if is_primary:
            record.command, record.versions = origin.command, origin.versions
            record.host = origin.host
            record.git = origin.git.model_dump() if origin.git else None
        if newest:
            record.status = "running"
            if not peers:
                record.bars, record.error, record.stop_reason = {}, None, None
        self._change(urgent=True)

    def rename(self, name: str) -> None:
        self.record.name = name
        self._change(urgent=True)

    def patch(self, patch: RunPatch) -> None:
        record = self.record
        described = dict(record.described)
        for name, description in patch.described.items():
            known = described.get(name, Description())
            described[name] = known.model_copy(update={"draws": None, "warmup": None}) | description
        record.described = {name: each for name, each in described.items() if each != Description()}
        muted = dict.fromkeys([*record.muted_findings, patch.mute])
        record.muted_findings = [each for each in muted if each and each != patch.unmute]
        self._apply_update(patch.revision)
        self._change(urgent=True)

    def ask(self, controls: Controls) -> None:
        """Asks the latest attempt, and none that resumes the run later."""
        for entry in self.record.commit.newest.values():
            entry.controls |= controls
        self._change(urgent=True)

    def freeze(self, status: Status) -> FrozenRun:
        rows = {folder: self.rows(folder) for folder in self.record.commit.series}
        return FrozenRun.of(self.stored.files.id, status, self.record, rows)

    def is_unfinished(self, writer: str) -> bool:
        """Whether this writer's silence says anything about the run's status."""
        return self._is_newest(writer) and not self.record.commit.writers[writer].ending

    def set_lost(self, lost: bool) -> bool:
        """Says whether that changed the status."""
        if self.record.status != ("running" if lost else "lost"):
            return False
        # A run that has ended is briefly running again while an old spool is written into it.
        self.record.status = (self._worst_ending() or "lost") if lost else "running"
        self._change(urgent=True)
        return True

    def accept(self, writer: str, frame: Frame, nbytes: int, limited: bool = True) -> None:
        """Takes a frame in, unless it has been here before.

        If ``limited``, chains and bars past a writer's limits are left out, and rows so counted.
        """
        entry = self.record.commit.writers[writer]
        if frame.number <= entry.frame:
            return
        entry.frame = frame.number
        self.charges[writer] = self.charges.get(writer, 0) + frames.charge(nbytes)
        shares = len(self.record.commit.writers) if limited else math.inf
        for block in frame.blocks:
            for form, rows in self._forms.sort(block):
                self._take_rows(entry, self._folder(form or self._forms.begin(rows)), rows, shares)
        self._take_metadata(writer, frame.metadata, shares)

    def pending(self) -> Pending:
        rows = {folder: list(tail) for folder, tail in self._tails.items() if tail}
        attributes = self._dumper.dump(self.record)
        pending = Pending(attributes, rows, self._trim, dict(self.charges), self.version)
        self.urgent = self._trim = False
        return pending

    def settle(self, pending: Pending) -> None:
        """Call once ``pending`` is on disk."""
        for folder, parts in pending.rows.items():
            del self._tails[folder][: len(parts)]
        for writer, charge in pending.charges.items():
            self.charges[writer] -= charge
        self._committed, self.settled_version = pending.attributes["commit"], pending.version
        self.record.commit.results = self._committed.get("results")
        self.urgent = self.urgent and self.dirty

    def retry(self, pending: Pending) -> None:
        self._trim = self._trim or pending.trim

    def widen(self, folder: str, series: Series) -> None:
        """Gives a series wider dtypes. The store follows at the next commit."""
        if series != self.stored.series[folder].series:
            stored = self.stored.series[folder] = self.stored.series[folder].widened(series)
            dtypes = [leaf.numpy_dtype for leaf in stored.columns]
            tail = self._tails.get(folder, [])
            self._tails[folder] = [tuple(map(np.asarray, part, dtypes)) for part in tail]

    def _folder(self, form: Form) -> str:
        """Also brings the series up to date with its form."""
        if (folder := self._folders.get(form)) is None:
            folder = self._folders[form] = self.stored.add_series(form.series)
            self.record.commit.series[folder] = SeriesEntry()
            if form.series.has_strings:
                self.record.format = STRING_FORMAT
        self.widen(folder, form.series)
        self.record.commit.series[folder].loose = sorted(form.loose)
        return folder

    def _take_rows(self, entry: WriterEntry, folder: str, block: Block, shares: float) -> None:
        """The run has room for ``shares`` times what one writer may record."""
        every = self.record.commit.series
        series = every[folder]
        room = lambda: (
            shares * limits.CHAIN_GAPS - sum(admission.gaps(s.chains) for s in every.values())
        )
        series.chains, kept = admission.admit(series.chains, block, room)
        if len(kept) < len(block):
            self.exceeded.add(f"{limits.CHAIN_GAPS:,} gaps between the ids of chains")
        entry.produced += len(block)
        if len(kept):
            step, chain, *rest = kept.columns
            if block.counted:
                step, commit = step + entry.logged_before, self.record.commit
                commit.logged = min(max(commit.logged, int(step.max()) + 1), HIGHEST_COUNT)
            entry.fit = max(entry.fit, block.fit)
            attempt = np.full(len(kept), entry.attempt + block.fit, np.int32)
            self._tails.setdefault(folder, []).append((step, chain, attempt, *rest))
            series.rows += len(kept)
            series.repeats |= block.repeats
            entry.rows += len(kept)

    def _take_metadata(self, writer: str, metadata: FrameMetadata, shares: float) -> None:
        record, entry = self.record, self.record.commit.writers[writer]
        entry.produced = max(entry.produced, metadata.produced)
        dropped = sum(other.produced - other.rows for other in record.commit.writers.values())
        record.dropped = min(dropped, HIGHEST_COUNT)
        if self._is_newest(writer):
            record.updated = max(record.updated, metadata.time)
            record.devices = metadata.devices or record.devices
            self._take_bars(entry, metadata.bars, shares)
        for name, description in metadata.described.items():
            self._take_description(writer, name, description)
        if new := metadata.system:
            known = record.commit.system or System()
            record.commit.system = known | new if self._is_newest(writer) else new | known
        for cause in metadata.causes:
            self._take_cause(entry, cause)
        for update in metadata.revisions:
            self._apply_update(update, late=not self._is_newest(writer))
        if metadata.ending:
            self._end(writer, metadata.ending)
        self._trim = self._trim or metadata.flush
        self._change(urgent=metadata.flush or metadata.ending is not None)

    def _apply_update(self, update: RunUpdate, late: bool = False) -> None:
        """One that is ``late``, from the spool of an earlier attempt, only fills gaps."""
        record, commit, added = self.record, self.record.commit, update.config
        if added:
            record.config, commit.added_config = (
                with_settings(added, old) if late else with_settings(old, added)
                for old in (record.config, commit.added_config)
            )
        if update.tags is not None and not (late and record.tags):
            record.tags = list(dict.fromkeys(update.tags))
        if update.note is not None and not (late and record.note):
            record.note = update.note

    def _take_cause(self, entry: WriterEntry, cause: Cause) -> None:
        if cause not in entry.causes:
            ended = cause.series, cause.chain, True
            kept = [
                each for each in entry.causes if (each.series, each.chain, each.pending) != ended
            ]
            entry.causes = [*kept, cause][: limits.CAUSES]
            self._change(urgent=True)

    def _take_description(self, writer: str, name: str, description: Description) -> None:
        """The spool of an earlier attempt may come late, and then only adds to what is known."""
        known = self.record.described.get(name, Description())
        if (
            now := known | description if self._is_newest(writer) else description | known
        ) != known:
            self.record.described[name] = now
            self._change(urgent=True)

    def _take_bars(self, entry: WriterEntry, new: tuple[Bar, ...], shares: float) -> None:
        bars = self.record.bars
        count = sum(map(len, bars.values())) if new else 0
        for bar in new:
            before = bars.get(bar.name, {})
            others, afresh = count - len(before), bar.pass_number > entry.passes.get(bar.name, 0)
            if not before and len(bars) >= shares * limits.BAR_NAMES:
                self.exceeded.add(f"{limits.BAR_NAMES:,} names of bars")
            elif (
                count >= shares * limits.BARS
                and bar.chain not in before
                and not (before and afresh)
            ):
                self.exceeded.add(f"{limits.BARS:,} bars")
            else:
                self._take_bar(entry, bar)
                count = others + len(bars[bar.name])

    def _take_bar(self, entry: WriterEntry, bar: Bar) -> None:
        """The processes of a job begin a pass one by one, and those that are behind still show."""
        bars = self.record.bars.setdefault(bar.name, {})
        if bar.pass_number > entry.passes.get(bar.name, 0):
            entry.passes[bar.name] = bar.pass_number
            bars = self.record.bars[bar.name] = since_pass(bars, bar.pass_number)
        if bar.chain not in bars or bars[bar.chain].pass_number <= bar.pass_number:
            bars[bar.chain] = BarEntry(**dict(bar))

    def _end(self, writer: str, ending: Ending) -> None:
        record, before = self.record, self._worst_ending()
        record.commit.writers[writer].ending = ending.status
        if self._is_newest(writer):
            worst = self._worst_ending()
            if worst == ending.status != before:
                record.error, record.stop_reason = ending.error, ending.stop_reason
            if worst and all(entry.ending for entry in self.record.commit.newest.values()):
                record.status = worst

    def _worst_ending(self) -> Status | None:
        endings = (entry.ending for entry in self.record.commit.newest.values())
        return min(endings, key=_WORST_FIRST.index, default=None)

    def _job(self, process: Process | None) -> list[WriterEntry]:
        return [
            entry
            for entry in self.record.commit.writers.values()
            if process and entry.origin.process and entry.origin.process.job == process.job
        ]

    def _is_newest(self, writer: str) -> bool:
        writers = self.record.commit.writers
        return writers[writer].attempt == max(entry.attempt for entry in writers.values())

    def _change(self, urgent: bool) -> None:
        self.version += 1
        self.urgent = self.urgent or urgent


def _index(origin: Origin) -> int:
    return origin.process.index if origin.process else 0
