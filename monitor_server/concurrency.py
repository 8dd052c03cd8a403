"""Parts built on asyncio: background tasks, a signal to wake them, and a two-way connection."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, Protocol


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns once they have ended, whatever they raised."""
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.gather(*ending, return_exceptions=True)


class Background:
    """Tasks that come and go. Unlike in a TaskGroup, one that fails does not end the others.

    asyncio holds a task only weakly, so one that nobody keeps may vanish while it waits.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await cancel_all(self._tasks)


class Signal:
    """Wakes every task that waits on it."""

    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def fire(self) -> None:
        self.count += 1
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class Closed(Exception):  # noqa: N818 - the usual way for a connection to end, not an error
    pass


class Duplex(Protocol):
    """A two-way connection, such as a websocket. Both methods raise Closed once it has ended."""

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
