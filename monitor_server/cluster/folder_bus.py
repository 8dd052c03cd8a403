"""A bus that is only files, for servers that share a folder and may not reach each other.

A lease is a ``monitor_core.lease``. A message is a file in the folder of the server that it is for.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from monitor_core import lease
from monitor_core.filesystem import is_gone, when_free
from monitor_core.store.local import LocalRoot
from monitor_core.store.run import explain
from monitor_server.cluster.bus import BusError
from monitor_server.concurrency import Signal

_QUICKEST_LOOK_SECONDS = 0.05
_SUFFIX = ".message"
_Result = TypeVar("_Result")


class FolderBus:
    def __init__(self, root: LocalRoot) -> None:
        self.address = root.address
        self._root = root
        self._sent: Counter[str] = Counter()
        self._talking = Signal()

    async def lease(self, run_ids: Sequence[str]) -> list[str]:
        """Those that are held renew themselves."""
        return [
            self.address if self._root.has_lease(id_) else await _call(self._root.take, id_)
            for id_ in run_ids
        ]

    async def holder(self, run_id: str) -> str | None:
        holder = await _call(self._root.holder, run_id)
        return holder.address if holder else None

    async def release(self, run_id: str) -> None:
        await _call(self._root.release, run_id)

    async def send(self, address: str, messages: Sequence[bytes]) -> None:
        self._sent[address] += 1
        name = f"{self.address}.{self._sent[address]:012d}"

        def write(address: str) -> None:
            draft = self._root.folder_of(address) / name
            parts = (part for each in messages for part in (len(each).to_bytes(4), each))
            when_free(lambda: draft.write_bytes(b"".join(parts)))
            draft.rename(f"{draft}{_SUFFIX}")

        await _call(write, address)
        self._talking.fire()

    async def receive(self) -> list[bytes]:
        """Looks often while there is talk, and once a beat otherwise."""
        pause = _QUICKEST_LOOK_SECONDS
        while True:
            seen = self._talking.count
            await self._talking.wait(pause)
            if messages := await _call(self._collect, self.address):
                return messages
            quiet = seen == self._talking.count
            pause = min(2 * pause, lease.beat_seconds()) if quiet else _QUICKEST_LOOK_SECONDS

    async def close(self) -> None:
        """The store removes this server's folder."""

    def _collect(self, address: str) -> list[bytes]:
        if not (first := self._waiting()):
            return []
        # A listing may miss a file that came while it was made, and show its sender's next one.
        latest = {name.partition(".")[0]: name for name in first}
        messages = []
        for name in self._waiting():
            if name <= latest.get(name.partition(".")[0], ""):
                data = when_free((path := self._root.folder_of(address) / name).read_bytes)
                path.unlink()
                start = 0
                while start < len(data):
                    end = start + 4 + int.from_bytes(data[start : start + 4])
                    messages.append(data[start + 4 : end])
                    start = end
        return messages

    def _waiting(self) -> list[str]:
        try:
            names = os.listdir(self._root.folder_of(self.address))
        except OSError as error:
            if not is_gone(error):
                raise
            with suppress(OSError):
                self._root.make_own_folders()
            return []
        return sorted(name for name in names if name.endswith(_SUFFIX))


async def _call(function: Callable[[str], _Result], argument: str) -> _Result:
    try:
        return await asyncio.to_thread(function, argument)
    except OSError as error:
        raise BusError(explain(error)) from None
