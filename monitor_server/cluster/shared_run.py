"""A run in a shared store, which this server leads at some times and follows at others.

It stays one object through both, so that its viewers keep their place.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from monitor_core.health.findings import Report
from monitor_core.protocol.layout import STEP, Columns
from monitor_core.store.files import SupersededError
from monitor_core.store.record import RunRecord, Status
from monitor_core.store.run import StoredRun
from monitor_server import metrics
from monitor_server.runs.ledger import Ledger
from monitor_server.runs.live import Activity, LiveRun

_log = logging.getLogger(__name__)


class ReplicaLedger(Ledger):
    """Can hold a copy of the leader's ledger, in which each row has the leader's index."""

    @property
    def has_tail(self) -> bool:
        return any(self._tails.values())

    def mirror(self, record: RunRecord, series_rows: dict[str, tuple[int, int, Columns]]) -> bool:
        """Follows another server's ledger, and says whether that has committed more rows.

        ``series_rows`` gives each series' committed rows, its rows in all, and the last of those.
        """
        advanced = False
        for folder, (committed, count, latest) in series_rows.items():
            before = self.rows(folder).committed if folder in self.record.commit.series else 0
            tail = _without_first(self._tails.get(folder, []), committed - before)
            self._tails[folder] = [*tail, latest] if latest else tail
            record.commit.series[folder].rows = count
            advanced = advanced or committed > before
        record.commit.series = {folder: record.commit.series[folder] for folder in series_rows}
        record.commit.results = self.record.commit.results  # they are read from the store
        self.record = record
        return advanced

    def leads_to(self, later: RunRecord) -> bool:
        """Whether every row here has the same index in a record that was read from the store."""
        mine, theirs = self.record.commit, later.commit
        return (
            not self.has_tail
            and mine.writers.keys() <= theirs.writers.keys()
            and list(mine.series) == list(theirs.series)[: len(mine.series)]
            and all(entry.rows <= theirs.series[name].rows for name, entry in mine.series.items())
        )


def _without_first(parts: list[Columns], rows: int) -> list[Columns]:
    kept = []
    for part in parts:
        if rows < len(part[STEP]):
            kept.append(tuple(column[rows:] for column in part) if rows > 0 else part)
        rows -= len(part[STEP])
    return kept


class SharedRun(LiveRun):
    ledger: ReplicaLedger

    def __init__(
        self,
        ledger: ReplicaLedger,
        executor: Executor,
        on_change: Callable[[LiveRun], None],
        on_commit: Sequence[Callable[[LiveRun], None]],
    ) -> None:
        super().__init__(ledger, executor, on_change, on_commit)
        self.leading = False
        """Whether this server writes it. If not, its ledger follows the store or another's."""
        self._mirrored: Activity | None = None
        self._watching_servers: set[object] = set()

    @property
    def status(self) -> Status:
        return self._mirrored.status if self._mirrored else super().status

    @property
    def trouble(self) -> str | None:
        return self._mirrored.trouble if self._mirrored else super().trouble

    @property
    def activity(self) -> Activity:
        return self._mirrored or super().activity

    @property
    def report_of_leader(self) -> Report | None:
        return self._mirrored.report if self._mirrored else None

    @property
    def is_mirrored(self) -> bool:
        return self._mirrored is not None

    @property
    def watched(self) -> bool:
        return super().watched or bool(self._watching_servers)

    def set_remote_viewers(self, follower: object, watching: bool) -> None:
        before = self.watched
        (self._watching_servers.add if watching else self._watching_servers.discard)(follower)
        if self.watched != before:
            self.committed.fire()

    def mirror(self, activity: Activity | None, committed: bool) -> None:
        """Call after the ledger has followed another server's, or with None the store."""
        ended = self._mirrored and activity and self._mirrored.status != activity.status
        self._mirrored = activity
        if committed or ended:
            self._notify_of_commit()
        self.changed.fire()

    def move_on_to(self, stored: StoredRun, to_write: bool) -> bool:
        """Takes a newer reading of the store, unless that voids rows which were shown."""
        if self.superseded:
            return False
        if to_write or self._mirrored or stored.attributes != self.ledger.stored.attributes:
            if not self.ledger.leads_to((later := ReplicaLedger(stored)).record):
                return False
            self.ledger = later
            self.mirror(None, committed=True)
        return True

    def cede(self) -> None:
        """Call when another server has taken the run over."""
        if self.leading:
            metrics.ERRORS.labels("takeover").inc()
            details = {"event": "superseded", "run": self.id}
            _log.warning("another server has taken over run %s", self.id, extra=details)
            self.supersede()

    async def _commit(self) -> None:
        try:
            await super()._commit()
        except SupersededError:
            self.cede()
            self.supersede()
