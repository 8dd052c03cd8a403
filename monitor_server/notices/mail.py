"""A job has no recipients, and may reach none. It leaves its events in the store, as *mail*.

The folder's main server passes them to its outbox, now or whenever it next runs.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from monitor_core.store.files import NOTES
from monitor_core.store.folders import is_child
from monitor_core.store.local import LocalFiles, LocalRoot
from monitor_server.concurrency import Background
from monitor_server.notices.outbox import GIVE_UP_SECONDS, Event, Outbox

_MAIL = f"{NOTES}/mail"
_ROUND_SECONDS = 2.0
_IDLE_ROUND_SECONDS = 3600.0
_RETRY_SECONDS = 60.0


class _Letter(BaseModel):
    run: str
    events: Sequence[Event]


class Mailbox:
    """Stands in for a job's outbox."""

    def __init__(self, root: LocalRoot) -> None:
        self._root = root

    async def post(self, run_id: str, events: Sequence[Event]) -> bool:
        if events:
            letter = _Letter(run=run_id, events=events).model_dump_json().encode()
            key = f"{_MAIL}/{time.time_ns()}.{secrets.token_hex(4)}"
            await asyncio.to_thread(self._root.revise, key, lambda _: letter)
        return True

    async def close(self) -> None:
        """Nothing is under way."""


async def collect(root: LocalRoot, outbox: Outbox | None) -> None:
    """Runs for ever. A letter goes once its notices are out, or when it is too old for any."""
    files, tasks, taken = LocalFiles(root.folder / _MAIL), Background(), set[str]()

    async def see_out(name: str, letter: _Letter, outbox: Outbox) -> None:
        while True:
            with suppress(OSError):
                if await outbox.emptied(letter.run):
                    return await asyncio.to_thread(files.discard, name)
            await asyncio.sleep(_RETRY_SECONDS)

    async def take(name: str) -> None:
        made = name.partition(".")[0]
        if made.isdecimal() and int(made) / 1e9 < time.time() - GIVE_UP_SECONDS:
            await asyncio.to_thread(files.discard, name)
        elif outbox:
            data = await asyncio.to_thread(files.read, name)
            with suppress(ValidationError):
                letter = _Letter.model_validate_json(data or "")
                if is_child(letter.run):
                    await outbox.post(letter.run, letter.events)
                    tasks.start(see_out(name, letter, outbox))
            taken.add(name)

    try:
        while True:
            with suppress(OSError):
                names = await asyncio.to_thread(root.children, _MAIL)
                taken.intersection_update(names)
                for name in sorted(set(names) - taken):
                    await take(name)
            await asyncio.sleep(_ROUND_SECONDS if outbox else _IDLE_ROUND_SECONDS)
    finally:
        await tasks.close()
