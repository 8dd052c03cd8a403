"""A Duplex is a two-way connection, such as a websocket. Ingest and the live feed talk over one."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

from monitor_server.tasks import cancel_all


class Closed(Exception):  # noqa: N818 - the usual way for a connection to end, not an error
    pass


class Duplex(Protocol):
    """Both methods raise Closed once the peer has gone."""

    async def receive(self) -> str | bytes: ...

    async def send(self, message: str | bytes) -> None: ...


async def until_one_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    """Runs the two directions of a connection, and raises what the first to end raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await cancel_all(tasks)
