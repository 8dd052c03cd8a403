"""The thread that turns the queue's packed rows into frames, and appends them to the spool."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from monitor_client import notices
from monitor_client.recording import packed
from monitor_client.recording.numbering import Restarts
from monitor_client.recording.packed import CallSite, TracedDescription
from monitor_client.recording.progress import Bars
from monitor_client.recording.queue import BATCH_BYTES, Batch, Item, Queue
from monitor_client.recording.sender import Sender
from monitor_client.recording.spool import Medium, Spool
from monitor_client.recording.system import SystemLog
from monitor_client.recording.terminal import Hint, Terminal, print_above_bars
from monitor_client.waiting import POLL_SECONDS, StallTimer
from monitor_core.analysis import axes
from monitor_core.analysis.lanes import Lanes
from monitor_core.protocol import admission, frame, limits
from monitor_core.protocol.admission import Forms
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import (
    Array,
    Block,
    Cause,
    Description,
    Ending,
    FrameMetadata,
    RunUpdate,
    Series,
)

_JOINED_BYTES = 256 * limits.KIB  # a larger item is a block by itself, which saves a copy
_LEAF_MANIFEST_BYTES = 100  # roughly, besides its path


class Writer:
    def __init__(self, queue: Queue, spool: Spool, sender: Sender) -> None:
        self.devices: tuple[str, ...] | None = None
        self.dropped = 0
        self.hint = Hint()
        process = spool.header.hello.origin.process
        self.system = SystemLog(is_kept=process is None or process.index == 0)
        self._hinted = False
        self._queue = queue
        self._spool = spool
        self._sender = sender
        self._number = 0
        self._server_stalled_at: float | None = None
        self._produced = 0
        self._devices_spooled = False
        self._bars = Bars()
        self._terminal = Terminal()
        self._restarts = Restarts()
        self._admission = Admission()
        self._described: dict[str, Description] = {}
        self._lanes: Lanes | None = None
        self._traced: dict[str, Description] = {}
        """The traced description of each series that was last added to that."""
        self._unspooled: dict[str, Description] = {}
        """What has been described since the last frame that reached the disk."""
        self._causes: list[Cause] = []
        """Likewise."""
        self._updates: list[RunUpdate] = []
        """Likewise."""
        self._gradients: set[str] = set()
        """The series that snapshot(grad=True) has promised."""
        self._warn = notices.Once()

    def run(self, collect: Callable[[bool], int]) -> None:
        """``collect`` is as for ``Queue.take``."""
        self._sender.start()
        self._emit([])  # so that a run without rows is in the spool too
        ending = None
        while ending is None:
            batch = self._queue.take(self._sender.state.watched, collect)
            ending = next((request.ending for request in batch.flushes if request.ending), None)
            produced = self._produced
            try:
                if not batch.is_empty or self.system.is_urgent:
                    self._write(batch, ending)
                self._spool.save(self._queue.advance, now=bool(batch.flushes))
            except Exception as error:  # without this thread, no later row would be stored
                self._recover(produced + batch.count_rows(), ending, error)
            for request in batch.flushes:
                request.complete(self._number)
            del batch  # its rows would stay in memory while the queue is empty
            self._queue.done()

    def _write(self, batch: Batch, ending: Ending | None) -> None:
        self._drop(batch.refused)
        for name, description in batch.descriptions:
            self._describe(name, description)
        self._causes += batch.causes
        self._updates += batch.updates
        frames = list(map(self._within_limits, split_into_frames(self._blocks(batch.items)))) or [
            []
        ]
        if batch.flushes:
            self._bars.catch_up()
        moved = {name for name, _ in self._bars.changed} - self._bars.hidden
        for blocks in frames[:-1]:
            self._emit(blocks)
        self._emit(frames[-1], flush=bool(batch.flushes), ending=ending)
        for name in moved:
            self._terminal.draw(name, *self._bars.overall(name))
        if not self._hinted and (hint := self.hint.text):
            self._hinted = True
            print_above_bars(f"hint: {hint}")
        if ending:
            self._terminal.close()
            self._check_described()
            self._check_every_lane_recorded()
            self._check_gradients()
        # While the server takes them, syncing frames would only write every row to a disk twice.
        if batch.flushes and (self._sender.state.problem or not self._sender.state.reached):
            self._spool.sync(self._queue.advance)

    def _recover(self, produced: int, ending: Ending | None, error: Exception) -> None:
        """Counts what is left of a batch as dropped. ``produced`` includes the whole batch."""
        self._drop(produced - self._produced)
        self._bars = Bars()  # the fault may lie in them
        self._warn("fault", f"jax-monitor failed, and counts the rows that it lost: {error!r}")
        with suppress(Exception):
            self._emit([], flush=True, ending=ending)

    def _blocks(self, items: list[Item]) -> Iterator[Block]:
        for site, group in _groups(items):
            lines = np.frombuffer(b"".join(item.lines for item in group), np.uint32)
            lines = lines.reshape(-1, site.words)
            try:
                times = _wall_times(group, lines[0].nbytes)
                if (unfit := packed.unfit(lines)).any():
                    self._refuse(site, lines[unfit])
                    lines = lines.copy()
                    lines[unfit, packed.KEEP] = 0
                block = packed.unpack(site, lines, times, group[0].fit)
                self.system.note_steps(block)
                if site.kind == "progress":
                    self._bars.update(block, site.tag)
                elif len(block):
                    attempts = self._restarts.assign(block, group, lines)
                    if parts := [part for each in attempts for part in self._admission.sort(each)]:
                        self._add_traced_description(site)
                        self._gradients |= {site.gradient} if site.gradient else set()
                        self._bars.note_rows(block)
                    self._drop(len(block) - sum(map(len, parts)))
                    yield from parts
            except Exception as error:  # out of memory, most likely
                self._drop(packed.count_rows(site, lines))
                self._warn("fault", f"rows of {site.name!r} were dropped and counted: {error!r}")

    def _refuse(self, site: CallSite, lines: Array) -> None:
        self._drop(packed.count_rows(site, lines))
        self._warn(
            ("unfit", site.key),
            f"{site.name!r} was given a traced chain beyond 2**31, or a step beyond 2**63. Such "
            "rows are dropped and counted. Number the chains 0, 1, 2 and so on, and record a "
            "seed or an id as a leaf.",
        )

    def _within_limits(self, blocks: list[Block]) -> list[Block]:
        """Checks a frame's blocks in the order in which the server will."""
        kept = list(map(self._admission.with_known_chains, blocks))
        self._drop(sum(map(len, blocks)) - sum(map(len, kept)))
        if self._lanes:
            for block in kept:
                self._check_lanes(block.series, self._lanes.count)
        return list(filter(len, kept))

    def _check_lanes(self, series: Series, count: int) -> None:
        ranges = self._admission.chains[series]
        if ranges and (ranges[0][0] < 0 or ranges[-1][1] >= count):
            self._warn(
                "lanes",
                f"run(chains=) has settings for {count:,} lanes, but {series.name!r} has chains "
                f"{ranges[0][0]:,} to {ranges[-1][1]:,}, so they keep their numbers. Give each "
                "setting the shape of the vmaps. If an inner vmap is over environments or "
                "examples, map a lane's number in too, and pass it as chain=.",
            )

    def _check_every_lane_recorded(self) -> None:
        hello = self._spool.header.hello
        last = max((own[-1][1] for own in self._admission.chains.values() if own), default=None)
        if not self._lanes or last is None or hello.resumed or hello.origin.process:
            return
        if last + 1 < self._lanes.count:
            notices.warn(
                f"run(chains=) has settings for {self._lanes.count:,} lanes, but the rows have "
                f"only {last + 1:,}, which may now have the wrong names. Give each setting one "
                "value for each lane of the vmap."
            )

    def _describe(self, name: str, description: Description) -> None:
        if name not in self._described and len(self._described) >= limits.SERIES:
            self._warn(
                "described",
                f"this run has described {limits.SERIES:,} series, the limit, so what is said of "
                f"{name!r} and of other new ones is not stored. Describe only those it records.",
            )
            return
        if description.has_labels:
            whole = self._described | {name: self._described.get(name, Description()) | description}
            if sum(each.nbytes for each in whole.values() if each.has_labels) > limits.LABEL_BYTES:
                self._warn(
                    "labels",
                    f"this run's labels would take over {limits.LABEL_BYTES // limits.MIB} MiB, "
                    f"the limit, so those of {name!r} are not stored. Leave the longest "
                    "dimensions out of coords.",
                )
                description = description.model_copy(
                    update=dict.fromkeys(("dims", "coords", "implied", "layers"))
                )
        for kept in (self._described, self._unspooled):
            kept[name] = kept.get(name, Description()) | description
        self._lanes = Lanes.of(self._described)

    def _add_traced_description(self, site: CallSite) -> None:
        """Where it differs from what this run has described, the run's description wins."""
        if (
            site.traced_description
            and site.traced_description.description is not TracedDescription.description
        ):
            if self._traced.get(site.name) is site.traced_description.description:
                return
            self._traced[site.name] = site.traced_description.description
            known = self._described.get(site.name, Description())
            if (whole := site.traced_description.description | known) != known:
                self._describe(site.name, whole)

    def _check_described(self) -> None:
        hello = self._spool.header.hello
        unknown = []
        for name, description in self._described.items():
            if description.chains or (description.goal and self._admission.has_scalar(name)):
                continue
            if description.goal and self._admission.has_rows(name):
                notices.warn(
                    f"describe({name!r}) has a goal that is not used, since that is no scalar. "
                    f"Name one of its scalars as list_runs does, such as {name + '/score'!r}."
                )
            elif not self._admission.has_rows(name):
                unknown += [name] * (description != Description(implied=description.implied))
            elif description.dims or description.coords:
                for misfit in axes.misfits(self._admission.forms(name), description):
                    notices.warn(f"describe({name!r}) has labels that are not used: {misfit}")
        # An earlier attempt, or another process of the job, may have recorded it.
        if unknown and not hello.resumed and not hello.origin.process:
            notices.warn(
                f"describe({unknown[0]!r}) had no effect, since run {hello.run} has no rows of "
                "that name. Pass the name that snapshot() gets, while the same run is open."
            )

    def _check_gradients(self) -> None:
        if missing := sorted(
            name for name in self._gradients if not self._admission.has_rows(name)
        ):
            notices.warn(
                f"{missing[0]!r} has no rows, since no gradient flowed back through that snapshot. "
                "Call it inside what jax.grad differentiates, and go on with the value that it "
                "returns: x = mc.snapshot(name, x, step, grad=True)."
            )

    def _drop(self, rows: int) -> None:
        self._produced += rows
        self.dropped += rows

    def _emit(self, blocks: list[Block], flush: bool = False, ending: Ending | None = None) -> None:
        rows = sum(map(len, blocks))
        devices = None if self._devices_spooled else self.devices
        bars, system = self._bars.changed_bars(), None
        with suppress(Exception):  # no row is to be lost for what nobody asked for
            system = self.system.report(ending is not None, self.devices is not None)
        metadata = FrameMetadata(
            time=time.time(),
            produced=self._produced + rows,
            bars=bars,
            described=self._unspooled,
            causes=tuple(self._causes),
            revisions=tuple(self._updates),
            devices=devices,
            system=system,
            flush=flush or self._needs_commit(),
            ending=ending,
        )
        self._produced, self._number = metadata.produced, self._number + 1
        try:
            parts = frame.encode(Frame(self._number, tuple(blocks), metadata))
            medium = self._append(parts)
        except Exception as error:  # out of memory, most likely
            medium, self._spool.trouble = None, f"a frame could not be written ({error!r})"
        if medium == "disk":
            self._bars.changed.clear()
            self._unspooled, self._causes, self._updates = {}, [], []
            self._devices_spooled = self._devices_spooled or devices is not None
        else:
            self.dropped += 0 if medium else rows
            self._number += 1
            metadata = metadata.model_copy(update={"flush": flush or self._needs_commit()})
            self._spool.leave_note(self._number, frame.encode(Frame(self._number, (), metadata)))
            if medium == "memory":
                self._warn(
                    "memory",
                    f"{self._spool.trouble}. Rows wait in memory for the server instead, as far "
                    "as they fit. Make room, or set JAX_MONITOR_SPOOL to another, local folder.",
                )
            elif rows:
                why = "the rows in memory have no more room, and no server takes them"
                self._warn(
                    "dropped",
                    f"{why if self._spool.volatile else self._spool.trouble}. The loop goes on, "
                    "and rows are dropped and counted until there is room. Start the server, make "
                    "room, or raise every=.",
                )
        self._sender.wake()

    def _needs_commit(self) -> bool:
        """Whether to ask the server for an early commit, since only that frees the spool."""
        return self._spool.short_of_room and not self._sender.state.problem

    def _append(self, parts: list[memoryview]) -> Medium | None:
        """If there is no room, waits for as long as the server is making some."""
        while True:
            acked = self._sender.state.acked
            medium = self._spool.append(self._number, parts, self._queue.advance)
            if medium or not self._await_receipt(acked):
                return medium

    def _await_receipt(self, acked: int) -> bool:
        """Whether the server stores more than ``acked``. Each stall is waited for only once."""
        sender, state = self._sender, self._sender.state
        stall = StallTimer(state.advanced_at)
        while state.acked == acked:
            absent = sender.stopped or state.deleted or (state.failures and not state.reached)
            advanced_at = state.advanced_at
            if absent or self._server_stalled_at == advanced_at or stall.expired(advanced_at):
                self._server_stalled_at = advanced_at
                return False
            self._queue.advance()
            sender.changed.wait(POLL_SECONDS)
        return True


def _wall_times(items: list[Item], line_bytes: int) -> Array:
    """The lines of a buffered block are spread evenly over the time that it took."""
    _, lines, ends, spans, _ = zip(*items, strict=True)
    counts = np.array([len(each) // line_bytes for each in lines])
    if all(isinstance(end, float) for end in ends):
        times = np.repeat(ends, counts)
    else:
        times = np.concatenate(list(map(np.broadcast_to, ends, counts)))
    if any(spans):
        later = np.repeat(np.cumsum(counts), counts) - np.arange(1, len(times) + 1)
        times -= later * np.repeat(spans / counts, counts)
    return times


def _groups(items: list[Item]) -> list[tuple[CallSite, list[Item]]]:
    """Items of one site and fit together, but never out of their order within a name."""
    groups: list[tuple[CallSite, list[Item]]] = []
    latest: dict[tuple[bool, str], tuple[CallSite, list[Item]]] = {}
    for item in items:
        site = item.site
        group = latest.get(site.key)
        apart = len(item.lines) > _JOINED_BYTES or (group and group[1][0].fit != item.fit)
        if group is None or apart or (group[0] is not site and group[0] != site):
            group = latest[site.key] = (site, [])
            groups.append(group)
        group[1].append(item)
    return groups


def split_into_frames(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    """The blocks of each frame: about BATCH_BYTES of whole rows, or one larger row."""
    current: list[Block] = []
    size = 0
    for block in blocks:
        if not len(block):
            continue
        overhead = sum(len(leaf.path) + _LEAF_MANIFEST_BYTES for leaf in block.series.columns)
        rows = max(1, BATCH_BYTES * len(block) // block.nbytes)
        for start in range(0, len(block), rows):
            part = block[start : start + rows]
            if current and size + overhead + part.nbytes > BATCH_BYTES:
                yield current
                current, size = [], 0
            current.append(part)
            size += overhead + part.nbytes
    if current:
        yield current


class Admission:
    """Holds a run to its limits on series and chains, and warns of the rows that it drops."""

    def __init__(self) -> None:
        self._forms = Forms()
        self._series_count = 0
        self._fits: dict[str, int] = {}
        self.chains: dict[Series, admission.Ranges] = {}
        self._gaps = 0
        self._warn = notices.Once()

    def has_rows(self, name: str) -> bool:
        return name in self._fits

    def has_scalar(self, name: str) -> bool:
        """``name`` is as in ``list_runs``."""
        return any(
            leaf.size == 1 and name == "/".join(filter(None, [series.name, leaf.path]))
            for series in self.chains
            for leaf in series.leaves
        )

    def forms(self, name: str) -> list[Series]:
        return [series for series in self.chains if series.name == name]

    def sort(self, block: Block) -> Iterator[Block]:
        """Its rows by the series that they join, but for those over the limit."""
        for form, rows in self._forms.sort(block):
            if form or self._begin(rows):
                self._fits[block.series.name] = block.fit
                yield rows

    def _begin(self, block: Block) -> bool:
        series = block.series
        if self._series_count >= limits.SERIES:
            self._warn(
                "series",
                f"this run has {limits.SERIES:,} series, the limit, so rows of {series.name!r} and "
                "of other new ones are dropped and counted. Keep the name fixed, and pass the "
                "number that changes as step= or chain=.",
            )
            return False
        # A fresh fit may well be of another model, and the page joins pictures of all sizes.
        is_media = series.leaves and all(leaf.kind for leaf in series.leaves)
        if self._fits.get(series.name) == block.fit and not is_media:
            self._warn(
                ("sibling", series.name),
                f"{series.name!r} was recorded with a new shape, dtype or tree. Nothing is lost: "
                "each form is stored as a series of its own under that name. To keep them in "
                "one, record a value whose shape is fixed, such as a mean over the batch. For a "
                "dict whose keys come and go, call mc.log(values, step).",
            )
        self._forms.begin(block)
        self._series_count += 1
        return True

    def with_known_chains(self, block: Block) -> Block:
        """Without the rows of new chains that are over the limit."""
        before = self.chains.get(block.series, [])
        after, kept = admission.admit(before, block, lambda: limits.CHAIN_GAPS - self._gaps)
        self.chains[block.series] = after
        self._gaps += admission.gaps(after) - admission.gaps(before)
        if len(kept) < len(block):
            self._warn(
                "chains",
                f"the ids of this run's chains have {limits.CHAIN_GAPS:,} gaps, the limit, so rows "
                f"of new chains of {block.series.name!r} are dropped and counted. Number the "
                "chains 0, 1, 2 and so on, and record a seed or an id as a leaf.",
            )
        return kept
