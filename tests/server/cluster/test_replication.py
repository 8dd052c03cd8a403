"""The live feed between two servers in this process, on either bus."""

import asyncio
import random
from contextlib import AsyncExitStack, closing

import numpy as np

from monitor_core.protocol import limits
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import FIRST_LEAF, STEP
from monitor_core.protocol.records import FrameMetadata
from monitor_core.store.root import Store
from monitor_server.cluster import replication
from monitor_server.runs import committer
from monitor_server.service import Service

from harness import runs, wire


async def start(stack, bucket, bus):
    service = Service(stack.enter_context(closing(Store(bucket.url))), bus)
    service.start()
    stack.push_async_callback(service.close)
    return service.registry


def check(run, expected):
    """How many rows the run shows, once they have proved to be the first of those expected."""
    shown = 0
    for folder in run.ledger.record.commit.series:
        rows = run.ledger.rows(folder)
        assert rows.between(STEP, 0, rows.count).tolist() == list(range(rows.count))
        assert np.array_equal(
            rows.between(FIRST_LEAF, 0, rows.count), expected[folder][: rows.count]
        )
        shown += rows.count
    return shown


def test_a_follower_has_each_row_at_the_leaders_index_also_if_some_are_too_large_to_send(
    bucket, join, monkeypatch
):
    monkeypatch.setattr(committer, "_COMMIT_SECONDS", 600)
    monkeypatch.setattr(replication, "_SERIES_BYTES", 200)
    luck, hello = random.Random(0), wire.hello()
    values = {"small": np.arange(300.0), "large": np.arange(9000.0).reshape(300, 30)}
    values["text"] = np.array(["é" * n for n in range(300)], object)
    counts = dict.fromkeys(values, 0)

    async def shows(run, rows):
        while check(run, values) < rows:
            await run.changed.wait(0.05)

    async def main():
        async with AsyncExitStack() as stack, asyncio.timeout(120):
            here, there = [await start(stack, bucket, join()) for _ in range(2)]
            led = await here.acquire(hello.run, hello)
            writer = stack.enter_context(led.writer(hello))
            await led.drain()
            followed = await there.get(hello.run)
            stack.enter_context(followed.viewer())
            for number in range(1, 17):
                name, count = "large" if number % 4 == 0 else "small", luck.randint(1, 20)
                steps = np.arange(counts[name], counts[name] + count)
                block = wire.block(steps, values[name][steps], name)
                if name == "small":  # Python's ints, and then floats
                    values[name][steps] += 0.5 * (number > 6)
                    kind = float if number > 6 else int
                    block = wire.numbers(steps, values[name][steps].astype(kind), name)
                led.accept(writer, Frame(number, (block,), FrameMetadata()), 0)
                counts[name] += count
                if name == "large":
                    await led.drain()
                if luck.random() < 0.6 or number == 1:
                    await shows(followed, sum(counts.values()))
                    assert followed.ledger.has_tail or name == "large"
            monkeypatch.setattr(replication, "_SERIES_BYTES", 4 * limits.MIB)
            texts = runs.media(range(3), values["text"][:3].tolist(), "text", "text")
            led.accept(writer, Frame(17, (texts,), FrameMetadata()), 0)
            await shows(followed, sum(counts.values()) + 3)
            assert (followed.leading, followed.superseded, led.watched) == (False, False, True)

    asyncio.run(main())
