"""A follower keeps a copy of the leader's ledger, in which each row has the leader's index."""

from monitor_core.protocol.layout import STEP, Columns
from monitor_core.store.record import RunRecord
from monitor_server.runs.ledger import Ledger


class ReplicaLedger(Ledger):
    @property
    def has_tail(self) -> bool:
        return any(self._tails.values())

    def mirror(self, record: RunRecord, news: dict[str, tuple[int, int, Columns]]) -> bool:
        """Follows another server's ledger, and says whether that has committed more rows.

        ``news`` gives each series' committed rows, its rows in all, and the last of those.
        """
        advanced = False
        for folder, (committed, count, latest) in news.items():
            before = self.rows(folder).committed if folder in self.record.commit.series else 0
            tail = _without_first(self._tails.get(folder, []), committed - before)
            self._tails[folder] = [*tail, latest] if latest else tail
            record.commit.series[folder].rows = count
            advanced = advanced or committed > before
        record.commit.series = {folder: record.commit.series[folder] for folder in news}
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
