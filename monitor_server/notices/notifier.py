"""Decides which findings and endings get a notice, and words it.

It follows each run that this server writes, and lists it in the store as *awaited* until the notice
of its end is out. Any server finishes what another left undone for an awaited run, and none sends
notices of other runs. So a store full of old runs causes no flood. A job's own server only leaves
``mail``.
"""

import asyncio
import json
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from monitor_core.health.findings import Report
from monitor_core.names import one_line
from monitor_core.protocol.messages import Alert
from monitor_core.protocol.records import INTERRUPTED, PRUNED, STOPPED_ON_REQUEST
from monitor_core.store.run import DamagedRunError
from monitor_server.concurrency import Background
from monitor_server.diagnostics.checker import HealthChecker
from monitor_server.notices.mail import Mailbox
from monitor_server.notices.outbox import Event, Outbox
from monitor_server.runs import summaries
from monitor_server.runs.live import Diagnosis, LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunInfo, RunSummary

_AWAITED = "awaited"
_ROUND_SECONDS = 1.0
_SWEEP_SECONDS = 60.0
_FINISH_SECONDS = 0.02
_VERDICT_SECONDS = 2.0
"""How long the notice of an ending waits for the run's last examination."""
_RECENT_SECONDS = 3600.0
"""A run whose process is not connected, as with ``sync``, gets notices only while this fresh."""
_LASTING_SECONDS = 600.0
"""A run that is lost or stalled again gets another notice once that has lasted so long."""

_QUOTED_CHARS = 500
_MARKUP = re.compile(r"<(?=[!@#]|\w+:)|@(?=(?:everyone|here|channel|all)\b)|\](?=\()")
"""Where a chat would make a mention or a disguised link of a user's text."""


class Notifier:
    def __init__(
        self, registry: Registry, checker: HealthChecker, outbox: Outbox | Mailbox
    ) -> None:
        self._registry = registry
        self._checker = checker
        self._outbox = outbox
        self._following: set[str] = set()
        self._tasks = Background()
        self._listing = asyncio.Lock()

    def watch(self, run: LiveRun, entry_id: str | None = None) -> None:
        """Call when the server begins to write a run. An awaited one has an ``entry_id``."""
        if run.id not in self._following:
            self._following.add(run.id)
            self._tasks.start(self._follow_to_end(run, entry_id))

    async def sweep(self) -> None:
        """Takes up the awaited runs that have ended, or have notices waiting, for ever."""
        while True:
            with suppress(OSError):
                stored = await asyncio.to_thread(self._registry.store.read_note, None, _AWAITED)
                for run_id, entry_id in _parse_awaited(stored).items():
                    try:
                        self.watch(await self._registry.get(run_id), entry_id)
                    except (UnknownRunError, DamagedRunError):
                        await self._remove_awaited(run_id, entry_id)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def finish(self) -> None:
        """Returns once it has posted the end of each run that has ended."""
        while self._following:  # noqa: ASYNC110 - only at a job's end
            await asyncio.sleep(_FINISH_SECONDS)

    async def close(self) -> None:
        await self._tasks.close()
        await self._outbox.close()

    async def _follow_to_end(self, run: LiveRun, entry_id: str | None) -> None:
        with suppress(UnknownRunError, DamagedRunError, OSError):  # a sweep will come back to it
            try:
                entry_id = await self._follow(run, entry_id)
            finally:
                self._following.discard(run.id)
            if entry_id and isinstance(self._outbox, Outbox) and await self._outbox.emptied(run.id):
                await self._remove_awaited(run.id, entry_id)

    async def _follow(self, run: LiveRun, entry_id: str | None) -> str | None:
        """Returns its ``entry_id`` if all its notices have been posted."""
        state, listed, was_running = _PostedEvents(), entry_id, False
        while True:
            seen, was_running = run.committed.count, was_running or run.status == "running"
            is_recent = was_running and (self._registry.was_live(run.id) or _is_recent(run))
            if entry_id is None and (run.live_writers or is_recent):
                entry_id = secrets.token_hex(4)
            done = False
            if entry_id:
                with suppress(OSError):
                    listed = listed or await self._add_awaited(run.id, entry_id)
                with suppress(OSError):
                    done = await self._post_events(run, state)
            if (led := self._registry.writing.get(run.id)) is None:
                if done and seen == run.committed.count:
                    return entry_id
                if entry_id is None or run.status == "running":  # then it is another server's
                    return None
            if seen == run.committed.count:
                await run.committed.wait(_ROUND_SECONDS)
            if run.superseded or (led is not run and seen == run.committed.count):
                run = await self._registry.get(run.id)

    async def _post_events(self, run: LiveRun, state: "_PostedEvents") -> bool:
        """True once the run has ended, and all its events have been posted."""
        summary, info = summaries.summary(run), summaries.info(run)
        if summary.status != "running":
            diagnosis = await self._await_verdict(run, summary)
        elif self._registry.writing.get(run.id) is run and run.diagnosis:
            diagnosis = run.diagnosis
        else:
            diagnosis = Diagnosis()
        events = state.timed(list(_events(summary, info, diagnosis)))
        if (change_key := [replace(event, text="") for event in events]) != state.posted:
            state.settled = await self._outbox.post(run.id, events)
            state.posted = change_key
        return diagnosis.final and state.settled

    async def _await_verdict(self, run: LiveRun, summary: RunSummary) -> Diagnosis:
        deadline = time.monotonic() + _VERDICT_SECONDS
        while True:
            seen, diagnosis = run.committed.count, await self._checker.diagnosis(summary)
            if diagnosis.final or (left := deadline - time.monotonic()) <= 0:
                return diagnosis
            if run.status != summary.status:
                return Diagnosis()
            if seen == run.committed.count:
                await run.committed.wait(left)

    async def _add_awaited(self, run_id: str, entry_id: str) -> str:
        if isinstance(self._outbox, Outbox):
            await self._update_awaited(lambda awaited: awaited | {run_id: entry_id})
        return entry_id

    async def _remove_awaited(self, run_id: str, entry_id: str) -> None:
        """Not if the run has been resumed meanwhile, and so has another entry."""
        await self._update_awaited(
            lambda awaited: {k: v for k, v in awaited.items() if (k, v) != (run_id, entry_id)}
        )

    async def _update_awaited(self, change: Callable[[dict[str, str]], dict[str, str]]) -> None:
        def revise(stored: bytes | None) -> bytes:
            return json.dumps(change(_parse_awaited(stored))).encode()

        async with self._listing:
            await asyncio.to_thread(self._registry.store.revise_note, None, _AWAITED, revise)


class _PostedEvents:
    """The events that this server has posted for a run, and when each episode began."""

    def __init__(self) -> None:
        self.posted: list[Event] | None = None
        self.settled = False
        self._began: dict[tuple[str, float], float] = {}

    def timed(self, events: list[Event]) -> list[Event]:
        """The same events, with ``lasting`` set."""
        now = time.monotonic()
        episodes = [(each.topic, each.episode) for each in events if each.episode is not None]
        self._began = {key: self._began.get(key, now) for key in episodes}
        lasting = {key[0] for key, began in self._began.items() if now - began >= _LASTING_SECONDS}
        return [replace(event, lasting=event.topic in lasting) for event in events]


def _events(run: RunSummary, info: RunInfo, diagnosis: Diagnosis) -> Iterator[Event]:
    for each in diagnosis.occurrences:
        scope = each.alert.scope
        topic = json.dumps([each.since, scope.kind, scope.series, scope.leaf])
        episode = run.updated if scope.kind == "stalled" else None
        yield Event(topic, scope.kind, _text_of_finding(run, each.alert), episode=episode)
    # Whoever stopped a run knows, and the finding that stopped one has had its notice.
    asked = info.stop_reason or info.error in (
        x.error for x in (STOPPED_ON_REQUEST, INTERRUPTED, PRUNED)
    )
    if run.status != "running" and not (run.status == "stopped" and asked):
        yield Event(
            topic=json.dumps([info.attempts, run.status]),
            kind=run.status,
            text=_text_of_ending(run, info, diagnosis.report),
            is_ending=True,
            episode=run.updated if run.status == "lost" else None,
        )


def _is_recent(run: LiveRun) -> bool:
    return time.time() - summaries.summary(run).updated < _RECENT_SECONDS


def _parse_awaited(stored: bytes | None) -> dict[str, str]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(stored or "{}"))
    return {}


def _text_of_finding(run: RunSummary, alert: Alert) -> str:
    begun = f'Run "{_quoted(run.name)}"' + " has a warning" * (alert.severity == "warning")
    return f"{begun}: {_quoted(alert.text)} {_quoted(alert.advice)}".strip()


def _text_of_ending(run: RunSummary, info: RunInfo, report: Report) -> str:
    begun = f'Run "{_quoted(run.name)}"'
    if run.status == "lost":
        silent = "Its process was killed, or cannot reach the server."
        cause = f"The server cannot write it: {run.trouble}." if run.trouble else silent
        return f"{begun} is lost. {_quoted(cause)}"
    reason = (info.stop_reason or info.error or "").strip().rpartition("\n")[2]
    ending = f"{begun} has {run.status}" + (f": {_quoted(reason).rstrip('.')}." if reason else ".")
    if titles := dict.fromkeys(finding.title for finding in report.findings):
        label = "Warnings" if report.verdict == "warnings" else "Findings"
        return f"{ending} {label}: {_quoted(', '.join(titles))}."
    return f"{ending} No problems found." if report.verdict == "ok" else ending


def _quoted(text: str) -> str:
    text = text if len(text) <= _QUOTED_CHARS else f"{text[:_QUOTED_CHARS]}…"
    return _MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", one_line(text))
