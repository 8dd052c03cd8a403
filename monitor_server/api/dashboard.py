"""The routes that only the dashboard uses. They may change with it."""

import asyncio
import json
from contextlib import suppress
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import FastAPI, Query, WebSocket
from pydantic import ValidationError

from monitor_server.api import leaves
from monitor_server.api.sockets import accepted
from monitor_server.dashboard import search
from monitor_server.dashboard.broadcast import Broadcast
from monitor_server.dashboard.cache import Cache
from monitor_server.dashboard.chores import Chores
from monitor_server.dashboard.digesting import Digesting
from monitor_server.dashboard.feed import Feed
from monitor_server.dashboard.health.examiner import Examiner
from monitor_server.dashboard.health.findings import Report
from monitor_server.dashboard.search import Found
from monitor_server.dashboard.views.subjects import Whole
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary
from monitor_server.store.run import DamagedRunError

_PAGE_RUNS = 100
_QUERY_CHARS = 1000


class Listing(Found):
    health: dict[str, Report]


def add_to(app: FastAPI, registry: Registry) -> None:
    broadcasts: WeakValueDictionary[LiveRun, Broadcast] = WeakValueDictionary()
    chores = Chores(registry.traffic)
    examiner, digesting = Examiner(chores), Digesting(chores)

    def cache(run: LiveRun) -> Cache:
        return Cache(registry.store.cache(run.id), run.ledger.record.started)

    async def report(summary: RunSummary, warmup: int | None = None) -> Report:
        known, due = examiner.latest(summary, warmup)
        if due and not summary.trouble:
            with suppress(UnknownRunError, DamagedRunError):
                run = await registry.get(summary.id)
                examiner.examine(run, summaries.summary(run), warmup, cache(run))
        return known

    registry.on_commit += [chores.notice, lambda run: digesting.notice(run, cache(run))]
    leaves.add_to(app, registry)

    @app.get("/api/search")
    async def search_runs(
        query: Annotated[str, Query(max_length=_QUERY_CHARS)] = "",
        order: Annotated[str, Query(pattern=search.ORDERS)] = "-started",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=_PAGE_RUNS)] = _PAGE_RUNS,
    ) -> Listing:
        """One page of the runs that match, and what is known so far of their health."""
        runs = await registry.summaries()
        found = await asyncio.to_thread(search.search, runs, query, order, offset, limit)
        reports = await asyncio.gather(*map(report, found.runs))
        ids = (run.id for run in found.runs)
        return Listing(**dict(found), health=dict(zip(ids, reports, strict=True)))

    @app.get("/api/runs/{run_id}/health")
    async def read_health(run_id: str, warmup: Whole | None = None) -> Report:
        """The findings so far. Asking starts an examination. Draws count from the step warmup."""
        return await report(summaries.summary(await registry.get(run_id)), warmup)

    @app.websocket("/api/runs/{run_id}/live")
    async def follow_run(websocket: WebSocket, run_id: str) -> None:
        async with accepted(websocket) as socket:
            try:
                run = await registry.get(run_id)
                await Feed(socket, broadcasts.setdefault(run, Broadcast(run, cache(run)))).serve()
            except (UnknownRunError, DamagedRunError) as error:
                kind = "missing" if isinstance(error, UnknownRunError) else "damaged"
                await socket.send(json.dumps({"absence": {"kind": kind, "problem": str(error)}}))
            except ValidationError:
                await websocket.close(1008, "That is not a subscription.")
