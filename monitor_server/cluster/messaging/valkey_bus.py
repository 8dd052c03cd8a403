"""This is the bus on Valkey, and the only module that knows it. Every key expires in seconds."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import valkey
import valkey.asyncio

from monitor_client.protocol import limits
from monitor_server.cluster.messaging.bus import BusError

_ANSWER_SECONDS = 3.0
_BLOCK_SECONDS = 1
_BATCH = 64

_LEASE = """
local holders = {}
for i, key in ipairs(KEYS) do
    holders[i] = redis.call('GET', key) or ARGV[1]
    if holders[i] == ARGV[1] then redis.call('SET', key, ARGV[1], 'PX', ARGV[2]) end
end
return holders
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class ValkeyBus:
    """Servers meet if they name the same Valkey and the same store."""

    def __init__(self, url: str, store: str) -> None:
        """Raises ValueError for a bad address, and BusError if nothing answers there."""
        self.address = secrets.token_hex(8)
        self._prefix = f"jax-monitor:{hashlib.sha256(store.encode()).hexdigest()[:16]}"
        patience: dict[str, Any] = {
            "socket_timeout": _ANSWER_SECONDS,
            "socket_connect_timeout": _ANSWER_SECONDS,
        }
        with _translating(), valkey.from_url(url, **patience) as probe:  # type: ignore[no-untyped-call]
            probe.ping()
        self._valkey: Any = valkey.asyncio.Valkey.from_url(url, **patience)

    async def lease(self, run_ids: Sequence[str]) -> list[str]:
        keys = [self._key("lease", run_id) for run_id in run_ids]
        with _reaching():
            holders = await self._valkey.eval(_LEASE, len(keys), *keys, self.address, _lease_ms())
        return [holder.decode() for holder in holders]

    async def holder(self, run_id: str) -> str | None:
        with _reaching():
            holder = await self._valkey.get(self._key("lease", run_id))
        return holder.decode() if holder else None

    async def release(self, run_id: str) -> None:
        with _reaching():
            await self._valkey.eval(_RELEASE, 1, self._key("lease", run_id), self.address)

    async def send(self, address: str, messages: Sequence[bytes]) -> None:
        # A list, since Valkey cuts off a subscriber that falls 32 MB behind.
        key = self._key("inbox", address)
        with _reaching():
            async with self._valkey.pipeline() as together:
                await together.rpush(key, *messages).pexpire(key, _lease_ms()).execute()

    async def receive(self) -> list[bytes]:
        key, found = self._key("inbox", self.address), None
        while not found:
            with _reaching():
                found = await self._valkey.blmpop(
                    _BLOCK_SECONDS, 1, key, direction="LEFT", count=_BATCH
                )
        return list(found[1])

    async def announce(self, message: bytes) -> None:
        with _reaching():
            await self._valkey.publish(self._prefix, message)

    async def listen(self) -> AsyncGenerator[bytes | None, None]:
        with _translating():
            async with self._valkey.pubsub() as subscription:
                with _reaching():
                    await subscription.subscribe(self._prefix)
                pinged = False
                while True:
                    heard = await subscription.get_message(timeout=_ANSWER_SECONDS)
                    if heard is None and pinged:
                        raise valkey.TimeoutError("no answer to a ping")
                    if pinged := heard is None:
                        with _reaching():
                            await subscription.ping()
                    elif heard["type"] != "pong":
                        yield heard["data"] if heard["type"] == "message" else None

    async def close(self) -> None:
        await self._valkey.aclose()

    def _key(self, kind: str, name: str) -> str:
        return f"{self._prefix}:{kind}:{name}"


def _lease_ms() -> int:
    return int(1000 * limits.LEASE_SECONDS)


@contextmanager
def _reaching() -> Iterator[None]:
    with _translating():
        yield
    # Under Python 3.11 the client drops a cancellation that comes just as a write ends.
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except (valkey.ValkeyError, OSError) as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise BusError(f"Valkey cannot be reached ({cause}). Check it, and --valkey") from None
