"""The watchdog marks a run as lost when its writers fall silent, also one that was left running."""

import asyncio
from contextlib import suppress

from monitor_server.runs.registry import Registry

_ROUND_SECONDS = 0.5


async def watch(registry: Registry) -> None:
    listed = False
    while True:
        for run in list(registry.writing.values()):
            run.check_silence()
        with suppress(OSError):
            if not listed:
                await registry.catalog.scan()
                listed = True
            unattended = await registry.catalog.unattended(registry.writing.keys())
            await asyncio.gather(*map(registry.adopt, unattended))
        await asyncio.sleep(_ROUND_SECONDS)
