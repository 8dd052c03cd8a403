"""TensorBoard's logs as runs: one for each folder that has event files, and a series for each tag.

A job that is restarted writes some steps again. As in TensorBoard, the later rows then replace the
earlier ones from their first step on: they become a new attempt, and both are stored.
"""

from array import array
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from monitor_client.importing import summaries
from monitor_client.importing.event_file import CutShortError, events
from monitor_client.importing.found import Candidate, FoundRun
from monitor_client.importing.summaries import SCALAR, UnsupportedError
from monitor_core.protocol.records import Array, Block, Leaf, Series

_OF_ADD_HPARAMS = [
    f"_hparams_/{x}" for x in ("experiment", "session_start_info", "session_end_info")
]
_MOST_FINAL_METRICS = 1_000


def candidates(root: Path, logs: dict[Path, list[Path]]) -> list[Candidate]:
    """``logs`` has the event files by their folders, whose paths from ``root`` name the runs."""
    extra: dict[Path, list[Path]] = {}
    for folder, files in logs.items():
        if folder.parent in logs and _is_of_add_hparams(files):
            extra.setdefault(folder.parent, []).append(folder)
    # Several are the trials of a sweep, and so runs of their own.
    finals = {parent: logs.pop(own[0]) for parent, own in extra.items() if len(own) == 1}
    found = []
    for folder, files in logs.items():
        name = folder.relative_to(root).as_posix() if folder != root else root.name or "imported"
        final = finals.get(folder, [])
        nbytes = sum(file.stat().st_size for file in (*files, *final))
        found.append(Candidate(nbytes, partial(_read, name, files, final)))
    return found


def _first_events(path: Path, count: int) -> list[Any]:
    """A fault is left for the reading of the whole file to report."""
    found: list[Any] = []
    with suppress(CutShortError, ValueError, OSError):
        found.extend(islice(events(path), count))
    return found


def _is_of_add_hparams(files: list[Path]) -> bool:
    """PyTorch and tensorboardX put a run's settings and final metrics in a folder inside it."""
    first = _first_events(files[0], _MOST_FINAL_METRICS) if len(files) == 1 else []
    tags = [value.tag for event in first for value in event.summary.value]
    return tags[:3] == _OF_ADD_HPARAMS and len(set(tags)) == len(tags)


def _read(
    name: str, files: list[Path], final: list[Path], advance: Callable[[int], object]
) -> FoundRun:
    log = _Log(FoundRun(name))
    begun = lambda path: ([event.wall_time for event in _first_events(path, 1)], path.name)
    for path in sorted(files, key=begun):
        log.add_file(path, advance)
    for path in final:
        log.add_file(path, advance, final=True)
    return log.finish()


class _Rows:
    """Of one series, in the order in which they were written."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.steps, self.times = array("q"), array("d")
        self.values: MutableSequence[Any] = array("f") if series.leaves == SCALAR else []
        """A number for each row of a scalar, and otherwise a tuple of its leaves."""
        self.file_starts = {0}

    def blocks(self) -> Iterator[Block]:
        steps, times = np.asarray(self.steps), np.asarray(self.times)
        leaves = [self.values] if self.series.leaves == SCALAR else zip(*self.values, strict=True)
        values = map(np.asarray, leaves, (leaf.numpy_dtype for leaf in self.series.leaves))
        whole = (steps, np.zeros(len(steps), np.int32), times, *values)
        for fit, (start, stop) in enumerate(pairwise([*self._attempts(steps, times), len(steps)])):
            yield Block(self.series, whole, fit)[start:stop]

    def _attempts(self, steps: Array, times: Array) -> list[int]:
        """Where each begins. Writers side by side, and a late result of an old step, begin none."""
        starts, order = [0], np.argsort(steps, kind="stable")
        before = np.full(len(steps), -1)  # the last row that had the same step
        before[order[1:]] = np.where(np.diff(steps[order]) == 0, order[:-1], -1)
        for at in (np.flatnonzero(steps[1:] <= steps[:-1]) + 1).tolist():
            if at in self.file_starts:
                starts += [at] * bool(times[at] >= times[at - 1])
            elif steps[at] < steps[at - 1] and before[at] >= starts[-1]:
                starts.append(at)
        return starts


class _Log:
    def __init__(self, run: FoundRun) -> None:
        self._run = run
        self._rows: dict[tuple[str, tuple[Leaf, ...]], _Rows] = {}
        self._scalars: dict[str, _Rows] = {}
        """The same, by their tags: nearly all events are of these."""
        self._plugins: dict[str, str] = {}
        """Only a tag's first event need say what it is."""
        self._taken: set[str] = set()
        self._times: list[float] = []

    def add_file(self, path: Path, advance: Callable[[int], object], final: bool = False) -> None:
        """A ``final`` metric, all at step 0, must not replace the curve that has its name."""
        for each in self._rows.values():
            each.file_starts.add(len(each.steps))
        if final:
            self._taken, self._scalars = {name for name, _ in self._rows}, {}
        scalars = self._scalars
        try:
            for event in events(path, advance):
                if not (values := event.summary.value):
                    self._pass_over(event)
                for value in values:
                    form, rows = value.WhichOneof("value"), scalars.get(value.tag)
                    if rows and form == "simple_value":
                        rows.values.append(value.simple_value)
                    elif rows and (number := summaries.one_float(value.tensor)) is not None:
                        rows.values.append(number)
                    else:
                        self._add(event, value)
                        continue
                    rows.steps.append(event.step)
                    rows.times.append(event.wall_time)
        except CutShortError:
            self._run.skipped[f"record that is cut short, at the end of {path}"] += 1

    def _pass_over(self, event: Any) -> None:
        if (form := event.WhichOneof("what")) not in ("file_version", "session_log", "summary"):
            self._run.skipped[str(form)] += 1

    def _add(self, event: Any, value: Any) -> None:
        run, tag = self._run, value.tag
        run.identity = run.identity or event.SerializeToString(deterministic=True)
        plugin = self._plugins.setdefault(tag, value.metadata.plugin_data.plugin_name)
        try:
            if plugin == "hparams":
                run.config |= summaries.settings(value)
                self._times.append(event.wall_time)
                return
            for name, leaves, row in summaries.rows(value, plugin):
                name = f"hparams/{name}" if name in self._taken else name
                if (rows := self._rows.get((name, leaves))) is None:
                    rows = self._rows[name, leaves] = _Rows(summaries.series(name, leaves))
                if leaves == SCALAR:
                    self._scalars[tag] = rows
                rows.values.append(row[0] if leaves == SCALAR else row)
                rows.steps.append(event.step)
                rows.times.append(event.wall_time)
        except UnsupportedError as error:
            run.skipped[f"{tag[:100]} ({error})"] += 1

    def finish(self) -> FoundRun:
        run = self._run
        run.blocks = [block for rows in self._rows.values() for block in rows.blocks()]
        hidden: dict[str, int] = {}
        for block in run.blocks:
            steps, _, times = block.index
            self._times += [times.min(), times.max()]
            if repeated := len(steps) - len(np.unique(steps)):
                hidden[block.series.name] = hidden.get(block.series.name, 0) + repeated
        if hidden:
            run.remarks.append(
                f"{sum(hidden.values()):,} values, such as of {next(iter(hidden))!r}, are followed "
                "by another at the same step, which is the one that counts. open_run(raw=True) "
                "gives them all."
            )
        known = [float(time) for time in self._times if np.isfinite(time)] or [0.0]
        run.started, run.ended = min(known), max(known)
        return run
