"""Decides when a run's ledger goes to the store, and writes it there on a thread.

A commit costs much the same for few rows as for many, so a rest follows each. A flush, an ending,
or a writer that has used half of its window cuts the rest short.

A commit also rewrites the last chunk of each array, and some metadata. If that is far more than
the new rows, the rest is longer, so that a slow run does not wear a disk out.
"""

import asyncio
import logging
import time
from concurrent.futures import Executor

from monitor_core.analysis import Work
from monitor_core.analysis.rows import OutlineCache
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import Results
from monitor_core.protocol import limits
from monitor_core.store.files import SupersededError
from monitor_core.store.record import FrozenRun
from monitor_core.store.run import StoredRun, explain
from monitor_server import metrics
from monitor_server.concurrency import Signal
from monitor_server.runs.ledger import Ledger, Pending

_log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
_COMMIT_SECONDS = 2.0
_REST_PER_WORK = 30  # the server often shares its cores with the loop
_LONGEST_REST_SECONDS = 30.0
_LONGEST_FRUGAL_SECONDS = 45.0
_FREE_BYTES_PER_SECOND = 7 * limits.KIB  # 0.6 GB a day, and the file system adds some
_BYTES_PER_NEW_BYTE = 25
_BLOCK_BYTES = 4 * limits.KIB  # a disk writes one for each sync, however little has changed
_YOUNG_SECONDS = 10.0  # until then those blocks do not count

_RUNNING_RESULTS_SECONDS = 0.1
_ENDED_RESULTS_SECONDS = 2.0


class Committer:
    def __init__(self, executor: Executor) -> None:
        self.trouble: str | None = None
        """Why the last commit failed, if it did."""
        self.longest_frugal_seconds = _LONGEST_FRUGAL_SECONDS
        """Less if readers have only the store, and cannot ask for a commit."""
        self._executor = executor
        self._dirty_since: float | None = None
        self._next_commit = self._frugal_commit = 0.0
        self._made = self._last_started = time.monotonic()
        self._hurry = Signal()
        self._keeper = ResultKeeper()

    @property
    def waited(self) -> float:
        """For how many seconds something has been waiting for a commit."""
        return 0.0 if self._dirty_since is None else time.monotonic() - self._dirty_since

    @property
    def is_holding_back(self) -> bool:
        """Whether rows wait only so that less is written."""
        resting = self._next_commit < time.monotonic() < self._frugal_commit
        return resting and bool(self.waited)

    def on_change(self, ledger: Ledger) -> None:
        """Call after any change to the ledger."""
        if ledger.dirty and self._dirty_since is None:
            self._dirty_since = time.monotonic()
        if _is_pressing(ledger):
            self.hurry()

    def hurry(self) -> None:
        self._hurry.fire()

    async def until_due(self, ledger: Ledger) -> None:
        if self.trouble:
            await asyncio.sleep(RETRY_SECONDS)
        elif not _is_pressing(ledger):
            due = max(self._next_commit, self._frugal_commit)
            await self._hurry.wait(due - time.monotonic())

    async def commit(self, ledger: Ledger) -> bool:
        """False if the store failed. The ledger then still holds everything, for the next try."""
        pending, started = ledger.pending(), time.monotonic()
        frozen, files = ledger.freeze(ledger.record.status), ledger.stored.files
        written, writes = files.written, files.writes
        try:
            await asyncio.get_running_loop().run_in_executor(
                self._executor, self._write, ledger.stored, pending, frozen
            )
        except SupersededError:  # no later try can succeed
            raise
        except Exception as error:
            ledger.retry(pending)
            self._report(ledger.stored.files.id, explain(error))
            return False
        ledger.settle(pending)
        self.trouble = None
        metrics.ROWS.inc(sum(len(part[0]) for parts in pending.rows.values() for part in parts))
        metrics.ACK_LAG.observe(self.waited)
        self._dirty_since = started if ledger.dirty else None
        rest = max(_REST_PER_WORK * (time.monotonic() - started), _COMMIT_SECONDS)
        self._next_commit = time.monotonic() + min(rest, _LONGEST_REST_SECONDS)
        blocks = files.writes - writes if started > self._made + _YOUNG_SECONDS else 0
        self._pay_off(files.written - written + blocks * _BLOCK_BYTES, pending, started)
        return True

    def _pay_off(self, cost: int, pending: Pending, started: float) -> None:
        """Rests until the bytes that a commit wrote are within the budget."""
        new = sum(each.nbytes for parts in pending.rows.values() for part in parts for each in part)
        seconds, self._last_started = max(started - self._last_started, _COMMIT_SECONDS), started
        budget = max(_FREE_BYTES_PER_SECOND, _BYTES_PER_NEW_BYTE * new / seconds)
        self._frugal_commit = started + min(cost / budget, self.longest_frugal_seconds)

    def _write(self, stored: StoredRun, pending: Pending, frozen: FrozenRun) -> None:
        before, attributes = stored.attributes, pending.attributes
        results = before["commit"].get("results")
        # A resumed run may have results by the rules of an earlier release.
        changed = any(before[key] != attributes[key] for key in ("described", "versions"))
        if results is None or pending.rows or changed:
            results = self._keeper.results(frozen)
        attributes["commit"]["results"] = results
        stored.commit(attributes, pending.rows, pending.trim)

    def _report(self, run_id: str, trouble: str) -> None:
        metrics.ERRORS.labels("commit").inc()
        if self.trouble is None:
            details = {"event": "unwritable", "run": run_id}
            _log.error("run %s cannot be written: %s", run_id, trouble, extra=details)
        self.trouble = trouble


def _is_pressing(ledger: Ledger) -> bool:
    return ledger.urgent or max(ledger.charges.values(), default=0) >= limits.WINDOW_BYTES // 2


class ResultKeeper:
    """Works out the results for a run's commit record, without holding up the commit for long.

    New rows are still in memory, and cost little. After a resume or a repeated step the store must
    be read. If that takes too long it goes on at the next commit, and until then the record has no
    results: whoever wants them works them out from the rows.
    """

    def __init__(self) -> None:
        self._tally = Tally()
        self._outlines = OutlineCache()
        self._unfinished: Work[Results] | None = None

    def results(self, run: FrozenRun) -> Results | None:
        allowed = _RUNNING_RESULTS_SECONDS if run.status == "running" else _ENDED_RESULTS_SECONDS
        deadline = time.monotonic() + allowed
        try:
            if self._unfinished and self._advance(self._unfinished, deadline) is None:
                return None
            return self._advance(self._tally.results(run.current(self._outlines)), deadline)
        except Exception as error:  # old rows that cannot be read must not keep new ones out
            _log.debug("the results of run %s cannot be worked out: %r", run.id, error)
            return None

    def _advance(self, work: Work[Results], deadline: float) -> Results | None:
        self._unfinished = None
        try:
            next(work)
            while time.monotonic() < deadline:
                next(work)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        self._unfinished = work
        return None
