"""The bus on Valkey. Every key expires in seconds."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import valkey
import valkey.asyncio

from monitor_core.protocol import limits
from monitor_server.cluster.bus import BusError

_ANSWER_SECONDS = 3.0
_BLOCK_SECONDS = 1
_BATCH = 64
_PATIENCE: dict[str, Any] = {
    "socket_timeout": _ANSWER_SECONDS,
    "socket_connect_timeout": _ANSWER_SECONDS,
}

_LEASE = """
local holders = {}
for i, key in ipairs(KEYS) do
    holders[i] = redis.call('GET', key) or ARGV[1]
    if holders[i] == ARGV[1] then redis.call('SET', key, ARGV[1], 'PX', ARGV[2]) end
end
return holders
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"

_FIXES = {
    r"CROSSSLOT|same slot|MOVED|CLUSTERDOWN|cluster mode": (
        "It is in cluster mode, which jax-monitor cannot use. Pass --valkey one that has "
        "cluster-enabled no; a single small node is enough"
    ),
    r"unknown command": "Pass --valkey any Valkey, or Redis 7 or later, with no command disabled",
    r"read only": "It is a replica. Pass --valkey the primary's address",
    r"permission": (
        "Allow its user the keys and channels jax-monitor:*, and the commands for strings, lists, "
        "expiry, scripts, transactions and publishing"
    ),
    r"maxmemory": "Raise its maxmemory",
}
"""For what a Valkey may say when it answers, but will not do a command."""


class ValkeyBus:
    """Servers meet if they name the same Valkey and the same store."""

    def __init__(self, url: str, store: str) -> None:
        """Raises ValueError for a bad address, and BusError if no fit Valkey answers there."""
        self.address = secrets.token_hex(8)
        self._prefix = f"jax-monitor:{hashlib.sha256(store.encode()).hexdigest()[:16]}"
        self._url = url
        self._refusal: BusError | None = None
        """Of any command. Most callers just try again, so it is ``listen`` that reports it."""
        self._probe()
        self._valkey: Any = valkey.asyncio.Valkey.from_url(url, **_PATIENCE)

    async def lease(self, run_ids: Sequence[str]) -> list[str]:
        keys = [self._key("lease", run_id) for run_id in run_ids]
        with self._reaching():
            holders = await self._valkey.eval(_LEASE, len(keys), *keys, self.address, _lease_ms())
        return [holder.decode() for holder in holders]

    async def holder(self, run_id: str) -> str | None:
        with self._reaching():
            holder = await self._valkey.get(self._key("lease", run_id))
        return holder.decode() if holder else None

    async def release(self, run_id: str) -> None:
        with self._reaching():
            await self._valkey.eval(_RELEASE, 1, self._key("lease", run_id), self.address)

    async def send(self, address: str, messages: Sequence[bytes]) -> None:
        # A list, since Valkey cuts off a subscriber that falls 32 MB behind.
        key = self._key("inbox", address)
        with self._reaching():
            async with self._valkey.pipeline() as together:
                await together.rpush(key, *messages).pexpire(key, _lease_ms()).execute()

    async def receive(self) -> list[bytes]:
        key, found = self._key("inbox", self.address), None
        while not found:
            with self._reaching():
                found = await self._valkey.blmpop(
                    _BLOCK_SECONDS, 1, key, direction="LEFT", count=_BATCH
                )
        return list(found[1])

    async def announce(self, message: bytes) -> None:
        with self._reaching():
            await self._valkey.publish(self._prefix, message)

    async def listen(self) -> AsyncGenerator[bytes | None, None]:
        if self._refusal:
            await asyncio.to_thread(self._probe)
            self._refusal = None
        with self._translating():
            async with self._valkey.pubsub() as subscription:
                with self._reaching():
                    await subscription.subscribe(self._prefix)
                pinged = False
                while not self._refusal:
                    heard = await subscription.get_message(timeout=_ANSWER_SECONDS)
                    if heard is None and pinged:
                        raise valkey.TimeoutError("no answer to a ping")
                    if pinged := heard is None:
                        with self._reaching():
                            await subscription.ping()
                    elif heard["type"] != "pong":
                        yield heard["data"] if heard["type"] == "message" else None
        raise self._refusal

    async def close(self) -> None:
        await self._valkey.aclose()

    def _key(self, kind: str, name: str) -> str:
        return f"{self._prefix}:{kind}:{name}"

    def _probe(self) -> None:
        """Tries every command that the bus uses. It blocks."""
        # The tags put these in two slots of a cluster, as the leases of any two runs may be.
        first, second, inbox = (self._key("probe", f"{{{tag}}}{self.address}") for tag in "abc")
        client: Any = valkey.Valkey.from_url(self._url, **_PATIENCE)
        with self._translating(), client, client.pubsub() as subscription:
            client.eval(_LEASE, 2, first, second, self.address, _lease_ms())
            client.eval(_RELEASE, 1, first, self.address)
            client.pipeline().rpush(inbox, b"").pexpire(inbox, _lease_ms()).execute()
            client.blmpop(_BLOCK_SECONDS, 1, inbox, direction="LEFT", count=_BATCH)
            client.publish(inbox, b"")
            subscription.subscribe(self._prefix)
            subscription.get_message(timeout=_ANSWER_SECONDS)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        with self._translating():
            yield
        # Under Python 3.11 the client drops a cancellation that comes just as a write ends.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except valkey.ResponseError as error:
            self._refusal = BusError(_explain_refusal(str(error)))
            raise self._refusal from None
        except (valkey.ValkeyError, OSError) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise BusError(f"Valkey cannot be reached ({cause}). Check it, and --valkey") from None


def _lease_ms() -> int:
    return int(1000 * limits.LEASE_SECONDS)


def _explain_refusal(text: str) -> str:
    """Leaves out the command's arguments, which may be a user's rows."""
    text = text.rpartition("caused error: ")[2]
    cause = re.split(r",? with args| script: ", text)[0].rstrip(". ")
    fixes = (fix for sign, fix in _FIXES.items() if re.search(sign, cause, re.IGNORECASE))
    return f"Valkey refused a command ({cause}). {next(fixes, 'Check its log, and --valkey')}"
