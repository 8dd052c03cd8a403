"""Serves health and the live feed. These routes may change with the dashboard."""

import asyncio
from weakref import WeakValueDictionary

from fastapi import FastAPI, WebSocket
from pydantic import ValidationError

from monitor_core.health.findings import Report
from monitor_core.store.run import DamagedRunError
from monitor_server.api import leaves, sweeps
from monitor_server.api.sockets import accepted
from monitor_server.dashboard.broadcast import Broadcast
from monitor_server.dashboard.charts.subjects import Whole
from monitor_server.dashboard.feed import Absence, Feed, FeedMessage
from monitor_server.diagnostics.cache import Cache
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import UnknownRunError
from monitor_server.service import Service


def add_to(app: FastAPI, service: Service) -> None:
    registry, report = service.registry, service.examiner.report
    broadcasts: WeakValueDictionary[LiveRun, Broadcast] = WeakValueDictionary()
    leaves.add_to(app, service)
    sweeps.add_to(app, service)

    @app.get("/api/runs/{run_id}/health")
    async def read_health(
        run_id: str, warmup: Whole | None = None, present: bool = False
    ) -> Report:
        """The findings so far. Asking starts an examination. Draws count from the step warmup.

        With present, the answer for a running run waits until its latest row has been examined.
        """
        run = await registry.get(run_id)
        if present and run.status == "running":
            return await service.examiner.report_to_present(run, warmup)
        return await report(summaries.summary(run), warmup)

    @app.websocket("/api/runs/{run_id}/live")
    async def follow_run(websocket: WebSocket, run_id: str) -> None:
        async with accepted(websocket) as socket:
            try:
                run = await registry.get(run_id)
                broadcast = Broadcast(run, Cache.of(registry.store, run.freeze()))
                await Feed(socket, broadcasts.setdefault(run, broadcast)).serve()
            except (UnknownRunError, DamagedRunError) as error:
                if isinstance(error, DamagedRunError):
                    absence = Absence(kind="damaged", problem=str(error))
                elif await asyncio.to_thread(registry.store.was_deleted, run_id):
                    absence = Absence(kind="deleted", problem=f"The run {run_id} was deleted.")
                else:
                    absence = Absence(kind="missing", problem=str(error))
                await socket.send(FeedMessage(absence=absence).encode())
            except ValidationError:
                await websocket.close(1008, "That is not a subscription.")
