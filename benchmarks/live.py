"""How long a row takes from its callback to the websockets of twenty viewers."""

import asyncio
import json
import os
import struct
import time

import numpy as np
from websockets.asyncio.client import connect

from benchmarks.method import line

from harness.processes import Process
from harness.stored import Stored

VIEWERS = 20
WIDE_SECONDS = int(os.environ.get("WIDE_SECONDS", "300"))
LOOP = """
    import sys, time, jax, jax.numpy as jnp, monitor_client as mc
    leaves, steps, pause = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    tree = [jnp.zeros(()), *(jnp.zeros(64) for _ in range(leaves - 1))]
    step = jax.jit(lambda tree, i: mc.snapshot("x", jax.tree.map(lambda x: x + 1, tree), i))
    with mc.run():
        tree = step(tree, 0)
        input()
        start = time.monotonic()
        for i in range(1, steps):
            time.sleep(max(0, start + i * pause - time.monotonic()))
            tree = step(tree, i)
"""


def subject(leaf):
    shown = {"kind": "sweep", "chain": 0} if leaf else {"kind": "lines", "chains": [0]}
    return {"folder": "x", "leaf": leaf, **shown}


async def view(server, run_id, panels, steps, ready):
    """When each row first showed in the first panel."""
    arrivals = np.zeros(steps)
    url = f"ws://127.0.0.1:{server.port}/api/runs/{run_id}/live"
    async with connect(url, proxy=None, compression=None, max_size=None) as socket:
        wanted = [{"id": n, "subject": subject(n)} for n in range(panels)]
        await socket.send(json.dumps({"panels": wanted}))
        seen = 0
        while seen < steps:
            if isinstance(message := await socket.recv(), bytes):
                head = json.loads(message[4 : 4 + struct.unpack_from("<I", message)[0]])
                if head["panel"] == 0:
                    if not seen:
                        await ready.wait()
                    arrivals[seen : head["rows"]], seen = time.time(), head["rows"]
    return arrivals


async def watch(server, process, viewers, panels, steps):
    """Also samples how many rows the server holds but has not committed."""
    ready, backlog = asyncio.Barrier(viewers + 1), []
    views = asyncio.gather(
        *(view(server, process.run_id, panels, steps, ready) for _ in range(viewers))
    )
    await ready.wait()
    process.proceed()
    record, start = server.store / process.run_id / "zarr.json", time.time()
    while not views.done():
        series = json.loads(record.read_text())["attributes"]["commit"]["series"]
        backlog.append((time.time() - start, series.get("x", {"rows": 0})["rows"]))
        await asyncio.wait([views], timeout=1)
    return np.array(views.result()), np.array(backlog)


def follow(server, leaves, steps, pause, viewers, panels):
    settings = {"url": server.url, "spool": server.store.parent / "spool"}
    process = Process(server.store.parent / "loop.py", LOOP, leaves, steps, pause, **settings)
    server.await_run(process.run_id, rows=1)
    arrivals, committed = asyncio.run(watch(server, process, viewers, panels, steps))
    process.finish().kill()
    times = Stored(server.store / process.run_id).group["x/wall_time"][:]
    assert len(times) == steps
    latency = np.percentile((arrivals - times)[:, 1:], 95) * 1e3
    return latency, committed[:, 0] / pause + 1 - committed[:, 1]


def measure(server):
    latency, _ = follow(server, leaves=3, steps=2000, pause=0.01, viewers=VIEWERS, panels=3)
    work = f"callback to websocket, {VIEWERS} viewers of 3 panels, 100 rows/s"
    yield line(work, f"{latency:.0f} ms at the 95th percentile", "< 100 ms", latency < 100)

    latency, backlog = follow(
        server, leaves=1000, steps=WIDE_SECONDS, pause=1, viewers=1, panels=12
    )
    early, late = (half.max() for half in np.array_split(backlog, 2))
    measured = (
        f"at most {early:.0f} rows uncommitted in the first half, {late:.0f} in the second; "
        f"{latency:.0f} ms to a viewer at the 95th percentile"
    )
    work = f"1,000 leaves once a second, for {WIDE_SECONDS} s"
    yield line(work, measured, "bounded, and live", late <= 1.5 * early and latency < 1000)
