"""Keeps a run's results in its commit record, without holding up a commit for long.

New rows are still in memory, and cost little. After a resume or a repeated step the store must be
read. If that takes too long it goes on at the next commit, and until then the record has no
results: whoever wants them works them out from the rows.
"""

import logging
import time

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.outline import Outline
from monitor_core.analysis.rows import Rows
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import Results
from monitor_server.runs.frozen import FrozenRun

_log = logging.getLogger(__name__)

_RUNNING_SECONDS = 0.1
_ENDED_SECONDS = 2.0


class ResultKeeper:
    """It blocks."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._outlines: dict[str, Outline] = {}
        self._unfinished: Work[Results] | None = None

    def results(self, run: FrozenRun) -> Results | None:
        allowed = _RUNNING_SECONDS if run.status == "running" else _ENDED_SECONDS
        deadline = time.monotonic() + allowed
        try:
            if self._unfinished and self._advance(self._unfinished, deadline) is None:
                return None
            current = CurrentRun(
                run.rows, run.chains, run.last_attempt, self._outline, run.described
            )
            return self._advance(self._tally.results(current), deadline)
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

    def _outline(self, folder: str, rows: Rows) -> Outline:
        known = self._outlines.get(folder, Outline())
        outline = self._outlines[folder] = known.extended(rows, rows.count)
        return outline
