"""One run on disk, and the commit that advances it."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from monitor_client.protocol.records import Series
from monitor_server.store import groups
from monitor_server.store.disk import Disk
from monitor_server.store.folders import Folders
from monitor_server.store.record import FORMAT, RunRecord
from monitor_server.store.series import Columns, StoredSeries


class DamagedRunError(Exception):
    pass


def read_record(folder: Path) -> RunRecord:
    try:
        attributes = groups.read_attributes(folder)
        if attributes["format"] != FORMAT:
            raise DamagedRunError(
                f"Its format is {attributes['format']!r}, and this release reads {FORMAT}. "
                "Upgrade jax-monitor."
            )
        return RunRecord.model_validate(attributes)
    except (OSError, ValueError, KeyError) as error:
        raise _damaged(folder, error) from error


class StoredRun:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.folder = folder
        self.disk = Disk(folder.parent)
        self.series: dict[str, StoredSeries] = {}
        self.attributes = record.model_dump(mode="json")
        """As last committed."""
        self._folders = Folders(record.commit.series)

    @classmethod
    def create(cls, folder: Path, record: RunRecord) -> Self:
        if folder.exists() and any(folder.iterdir()):
            raise _damaged(folder, FileNotFoundError())
        run = cls(folder, record)
        run._write_attributes(run.attributes)
        return run

    @classmethod
    def open(cls, folder: Path) -> Self:
        record = read_record(folder)
        run = cls(folder, record)
        for name in record.commit.series:
            try:
                if name in ("", "..") or Path(name).name != name:
                    raise ValueError("a series lies outside the run")
                run.series[name] = StoredSeries.open(run.disk, folder / name)
            except (OSError, ValueError, KeyError) as error:
                raise _damaged(folder / name, error) from error
        return run

    def add_series(self, series: Series) -> str:
        """Picks the folder of a new series. Does not touch the disk."""
        name = self._folders.claim(series.name)
        self.series[name] = StoredSeries.plan(self.disk, self.folder / name, series)
        return name

    def commit(
        self, attributes: dict[str, Any], rows: Mapping[str, Sequence[Columns]], trim: bool
    ) -> None:
        """Writes ``rows`` after the committed ones, and then the record that counts them.

        If it fails or is cut off at any point, the old record still holds, and it can be repeated.
        """
        if not (self.folder / groups.METADATA).exists():
            raise DamagedRunError(f"{self.folder} was moved or deleted. Put it back")
        if rows and self.attributes["status"] != "running":
            # Only a running run may have arrays that are longer than its record says.
            self._write_attributes({**self.attributes, "status": "running"})
        ended = attributes["status"] != "running"
        committed = self.attributes["commit"]["series"]
        for name in attributes["commit"]["series"]:
            start = committed[name]["rows"] if name in committed else 0
            self.series[name].write(start, rows.get(name, ()), exact=trim or ended)
        if ended:
            self._remove_uncommitted(attributes["commit"]["series"])
        self.disk.barrier()
        self._write_attributes(attributes)

    def _write_attributes(self, attributes: dict[str, Any]) -> None:
        groups.write_attributes(self.disk, self.folder, attributes)
        self.disk.barrier()
        self.attributes = attributes

    def _remove_uncommitted(self, committed: Mapping[str, object]) -> None:
        """A crash can leave a series half made. Its rows are still in the writer's spool."""
        for folder in self.folder.iterdir():
            if folder.is_dir() and folder.name not in committed:
                with suppress(OSError, ValueError):
                    if not any(folder.iterdir()) or "leaves" in groups.read_attributes(folder):
                        shutil.rmtree(folder)
                        self.disk.changed(folder)


def _damaged(folder: Path, error: Exception) -> DamagedRunError:
    return DamagedRunError(
        f"{folder / groups.METADATA} cannot be read ({type(error).__name__}). Restore it from a "
        "backup; the arrays beside it may still open with zarr."
    )
