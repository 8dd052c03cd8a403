"""The server's figures for Prometheus, and the rate at which frames come in.

docs/deployment.md lists the figures. Slow work reads the rate, to give way to a burst.
"""

import asyncio
import math
import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from monitor_core.protocol.limits import MIB

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_REGISTRY = CollectorRegistry()
ProcessCollector(registry=_REGISTRY)

ROWS = Counter("jax_monitor_rows", "Rows committed to the store.", registry=_REGISTRY)
BYTES = Counter("jax_monitor_bytes", "Bytes of frames taken in.", registry=_REGISTRY)
ACK_LAG = Histogram(
    "jax_monitor_ack_lag_seconds",
    "For each commit, how long the oldest thing in it had waited.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 120),
    registry=_REGISTRY,
)
UNACKED = Gauge(
    "jax_monitor_unacked_seconds",
    "How long the oldest thing that is not yet committed has waited.",
    registry=_REGISTRY,
)
RUNS = Gauge("jax_monitor_runs", "Runs that this server is writing.", registry=_REGISTRY)
CONNECTIONS = Gauge("jax_monitor_connections", "Open websockets.", ["kind"], registry=_REGISTRY)
ERRORS = Counter("jax_monitor_errors", "Faults, by kind.", ["kind"], registry=_REGISTRY)

for _kind in ("writer", "viewer"):
    CONNECTIONS.labels(_kind)
for _kind in ("refusal", "commit", "listing", "takeover", "valkey", "notice"):
    ERRORS.labels(_kind)

_MEMORY_SECONDS = 0.5
_HEAVY_BYTES_A_SECOND = 8 * MIB
_POLL_SECONDS = 0.1


def exposition() -> bytes:
    return generate_latest(_REGISTRY)


class Traffic:
    def __init__(self) -> None:
        self._bytes = 0.0
        self._at = time.monotonic()

    def add(self, nbytes: int) -> None:
        now = time.monotonic()
        self._bytes = self._bytes * math.exp((self._at - now) / _MEMORY_SECONDS) + nbytes
        self._at = now

    @property
    def heavy(self) -> bool:
        self.add(0)
        return self._bytes / _MEMORY_SECONDS > _HEAVY_BYTES_A_SECOND

    async def wait_until_light(self, seconds: float) -> None:
        """Waits until it is light, or for this long."""
        deadline = time.monotonic() + seconds
        while self.heavy and (left := deadline - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(_POLL_SECONDS, left))
