"""The writer: it opens one run in the store, and commits rows to it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from monitor_core.protocol.layout import METADATA, Columns
from monitor_core.protocol.records import Series
from monitor_core.store import aside
from monitor_core.store.files import DamagedRunError, Files, OutageError, fetch, for_each
from monitor_core.store.folders import Folders
from monitor_core.store.record import FormatError, RunRecord, encode_group
from monitor_core.store.series import StoredSeries

__all__ = ["DamagedRunError", "StoredRun", "explain", "read_record"]

_FEW_SERIES = 16


def explain(error: Exception) -> str:
    """Why the store failed, for a user, without a full stop."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Make room in the server's store, or check its permissions"
    return str(error).rstrip(".") if isinstance(error, DamagedRunError | OSError) else repr(error)


def read_record(files: Files) -> RunRecord:
    return _read(files)[0]


def _read(files: Files) -> tuple[RunRecord, set[str]]:
    """The record, and the files that hold its bulky parts."""
    try:
        attributes, parts = aside.read(partial(fetch, files))
        return RunRecord.of(attributes), parts
    except aside.MissingPartError as error:
        raise DamagedRunError.at(files.describe(str(error)), "is missing") from None
    except FormatError as error:
        raise DamagedRunError(str(error)) from None
    except OutageError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise _damaged(files, METADATA, error) from error


class StoredRun:
    def __init__(self, files: Files, record: RunRecord, parts: Iterable[str] = ()) -> None:
        self.files = files
        self.series: dict[str, StoredSeries] = {}
        self.attributes = record.model_dump(mode="json")
        """As last committed."""
        self._aside = aside.Aside(files, set(parts))
        self._written: bytes | None = None
        """The file of that commit."""
        self._folders = Folders(record.commit.series)
        self._leftovers: dict[Series, StoredSeries] = {}
        """In a bucket, the series that an earlier owner began and never committed."""

    @classmethod
    def create(cls, files: Files, record: RunRecord) -> Self:
        # A user may have saved files here already, but series mean that a record was lost.
        if not files.is_empty() and any(StoredSeries.find(files, name) for name in files.folders()):
            raise _damaged(files, METADATA, FileNotFoundError())
        run = cls(files, record)
        run._sign()
        return run

    @classmethod
    def open(cls, files: Files) -> Self:
        """To read. Call ``claim`` before a commit."""
        record, parts = _read(files)
        run, names = cls(files, record, parts), list(record.commit.series)
        run.series = dict(zip(names, for_each(files.place, run._open_series, names), strict=True))
        return run

    def claim(self) -> None:
        """Shuts out the run's last owner. Raises SupersededError if it changed since ``open``."""
        if not self.files.owner:
            return
        self._sign()
        folders = self.files.folders()
        self._folders = Folders([*folders, *self.series])
        for name in sorted(set(folders) - set(self.series)):
            with suppress(DamagedRunError):  # then it is not ours
                leftover = self._open_series(name)
                self._leftovers.setdefault(leftover.series, leftover)

    @property
    def committed_rows(self) -> dict[str, int]:
        """By folder."""
        return {name: entry["rows"] for name, entry in self.attributes["commit"]["series"].items()}

    def is_current(self) -> bool:
        """Whether the store still has the record that was last read or committed."""
        known = RunRecord.model_validate(self.attributes)
        return read_record(self.files).model_dump_json() == known.model_dump_json()

    def add_series(self, series: Series, folder: str | None = None) -> str:
        """Picks the folder of a new series, unless its owner has. It writes nothing."""
        if leftover := self._leftovers.pop(series, None):
            folder = leftover.folder
        name = folder or self._free_folder(series.name)
        self.series[name] = StoredSeries.plan(self.files, name, series)
        return name

    def commit(
        self, attributes: dict[str, Any], rows: Mapping[str, Sequence[Columns]], trim: bool
    ) -> None:
        """Writes ``rows`` after the committed ones, and then the record that counts them.

        If it fails or is cut off at any point, the old record still holds, and it can be repeated.
        """
        if not self.files.owner:
            try:
                attributes = self._with_outside_changes(attributes)
            except DamagedRunError:
                self.files.abandon()  # another server may have made them
                raise
        if rows and self.attributes["status"] != "running":
            # Only a running run may have arrays that are longer than its record says.
            running = {key: self.attributes[key] for key in RunRecord.model_fields}
            self._write_attributes(attributes | running | {"status": "running"})
        if self.attributes["status"] == "running":
            self._write_rows(attributes, rows, trim)
        self._write_attributes(attributes)

    def _with_outside_changes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """With the attributes that a user has on the disk. Raises if that has rows unknown here."""
        own = {key: attributes[key] for key in RunRecord.model_fields}
        with suppress(OSError):
            if self._written and self.files.read(METADATA) == self._written:
                return self.attributes | own
        self._aside.forget()
        if not self.files.exists():
            raise DamagedRunError(f"{self.files.describe()} was moved or deleted. Put it back")
        try:
            found = read_record(self.files)
        except DamagedRunError:  # the one in memory is all that is left
            return attributes
        known = attributes["commit"]["writers"]
        for writer, entry in found.commit.writers.items():
            if writer not in known or entry.frame > known[writer]["frame"]:
                raise DamagedRunError(
                    f"{self.files.describe()} was replaced by a copy with other rows while it was "
                    "being written. Put it back, or restart the server to go on from the copy"
                )
        added = found.model_dump_json(exclude=set(RunRecord.model_fields))  # with null for NaN
        return {**own, **json.loads(added)}

    def _free_folder(self, name: str) -> str:
        """A bucket's folders were listed when it was claimed. On a disk, a user may add one."""
        while True:
            files, folder = self.files, self._folders.claim(name)
            with suppress(OSError):  # the commit will meet that too, and say so
                if not (files.owner or files.is_empty(folder) or StoredSeries.find(files, folder)):
                    continue
            return folder

    def _write_rows(
        self, attributes: dict[str, Any], rows: Mapping[str, Sequence[Columns]], trim: bool
    ) -> None:
        ended, names = attributes["status"] != "running", list(attributes["commit"]["series"])
        committed = self.attributes["commit"]["series"]

        def write(name: str) -> None:
            start = committed[name]["rows"] if name in committed else 0
            quick = len(rows) <= _FEW_SERIES and self.series[name].is_quick
            self.series[name].write(start, rows.get(name, ()), exact=trim or ended or quick)

        try:
            for_each(self.files.place, write, names if trim or ended else list(rows))
            if ended:
                self._clear_uncommitted(names)
            self.files.barrier()
        except BaseException:
            self.files.abandon()
            for series in [*self.series.values(), *self._leftovers.values()]:
                series.forget()
            raise

    def _sign(self) -> None:
        commit = self.attributes["commit"]
        if self.files.owner:
            commit = commit | {"epoch": commit["epoch"] + 1, "owner": self.files.owner}
        self._write_attributes(self.attributes | {"commit": commit})

    def _write_attributes(self, attributes: dict[str, Any]) -> None:
        self.files.write(METADATA, data := encode_group(self._aside.slim(attributes)))
        self.files.barrier()
        self.attributes, self._written = attributes, data
        self._aside.tidy()

    def _open_series(self, name: str) -> StoredSeries:
        try:
            return StoredSeries.open(self.files, name)
        except OutageError:
            raise
        except (OSError, ValueError, KeyError) as error:
            raise _damaged(self.files, f"{name}/{METADATA}", error) from error

    def _clear_uncommitted(self, committed: Sequence[str]) -> None:
        """A crash can leave a series half made. Its rows are still in the writer's spool."""
        if self.files.owner:
            for leftover in list(self._leftovers.values()):
                leftover.write(0, (), exact=True)
            return
        for name in set(self.files.folders()) - set(committed):
            with suppress(OSError):
                if unfinished := StoredSeries.find(self.files, name):
                    unfinished.discard()


def _damaged(files: Files, key: str, error: Exception) -> DamagedRunError:
    return DamagedRunError(
        f"{files.describe(key)} cannot be read ({type(error).__name__}). Restore "
        "it from a backup; the arrays beside it may still open with zarr."
    )
