"""The routes that only the dashboard uses."""

import json
from weakref import WeakValueDictionary

from fastapi import FastAPI, WebSocket
from pydantic import ValidationError

from monitor_server.api.sockets import accepted
from monitor_server.broadcast import Broadcast
from monitor_server.feed import Feed
from monitor_server.open_run import OpenRun
from monitor_server.registry import Registry, UnknownRunError
from monitor_server.store.run import DamagedRunError


def add_to(app: FastAPI, registry: Registry) -> None:
    broadcasts: WeakValueDictionary[OpenRun, Broadcast] = WeakValueDictionary()

    @app.websocket("/api/runs/{run_id}/live")
    async def follow_run(websocket: WebSocket, run_id: str) -> None:
        async with accepted(websocket) as socket:
            try:
                run = await registry.get(run_id)
                await Feed(socket, broadcasts.setdefault(run, Broadcast(run))).serve()
            except (UnknownRunError, DamagedRunError) as error:
                kind = "missing" if isinstance(error, UnknownRunError) else "damaged"
                await socket.send(json.dumps({"absence": {"kind": kind, "problem": str(error)}}))
            except ValidationError:
                await websocket.close(1008, "That is not a subscription.")
