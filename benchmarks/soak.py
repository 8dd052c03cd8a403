"""What watching costs over time: the browser's heap, and ingest while diagnostics are asked for."""

import itertools
import os
import threading
import time

import numpy as np

from benchmarks.method import interleaved, line

from harness import runs, wire
from harness.browser import chromium
from harness.charts import Chart

SECONDS = int(os.environ.get("SOAK_SECONDS", "600"))
CHAINS = 4
TICK_SECONDS = 0.1
TICK_STEPS = 10
INGEST_FRAMES = 300
FRAME_STEPS = 2500


def draws(random, first, steps, matrix):
    count = CHAINS * steps
    tree = {"mu": random.normal(size=count), "theta": random.normal(size=(count, 8))}
    tree |= {"w": random.random((count, 8, 8), "f4")} if matrix else {}
    step, chain = np.divmod(np.arange(count), CHAINS)
    return runs.rows(first + step, tree, "posterior", chain)


def heap_mib(session):
    """What survives a collection: JavaScript's objects, and the arrays behind them."""
    session.send("HeapProfiler.collectGarbage")
    usage = session.send("Runtime.getHeapUsage")
    return (usage["usedSize"] + usage["backingStorageSize"]) / 2**20


def heaps(server):
    random, views = np.random.default_rng(0), ["", "view=sampler"]
    with runs.writer(server) as writer, chromium() as browser:
        writer.commit(1, draws(random, 0, TICK_STEPS, True))
        pages = [browser.new_page(viewport={"width": 1400, "height": 1000}) for _ in views]
        for page, view in zip(pages, views, strict=True):
            page.goto(f"{server.url}/runs/{writer.id}#{view}")
        sessions = [page.context.new_cdp_session(page) for page in pages]
        samples, start = [], time.monotonic()
        ticks = round(SECONDS / TICK_SECONDS)
        for tick in range(1, ticks + 1):
            time.sleep(max(0, start + tick * TICK_SECONDS - time.monotonic()))
            writer.send(
                tick + 1, draws(random, tick * TICK_STEPS, TICK_STEPS, True), time=time.time()
            )
            if tick in (ticks // 8, ticks // 4, ticks // 2, ticks):
                samples.append([heap_mib(session) for session in sessions])
        last = f"step {(ticks + 1) * TICK_STEPS - 1:,}"
        for page, name in zip(pages, ("mu", "Trace of mu"), strict=True):
            Chart(page, name).note.filter(has_text=last).wait_for()
        writer.commit(ticks + 2, ending=wire.FINISHED)
    # A chart's bins fill up and halve again, so it has as many each time that its steps double.
    for name, sizes in zip(("charts", "sampler"), np.transpose(samples), strict=True):
        work = f"the browser's heap, {name}, live at 400 rows/s"
        times = ", ".join(f"{SECONDS / part:.0f}" for part in (8, 4, 2, 1))
        measured = f"{', '.join(f'{size:.1f}' for size in sizes)} MiB after {times} s"
        yield line(work, measured, "flat: the last < 1.1× the second", sizes[-1] < 1.1 * sizes[1])


def ingest_seconds(server, watched):
    block, done = draws(np.random.default_rng(0), 0, FRAME_STEPS, False), threading.Event()
    step, *rest = block.columns

    def ask(run_id):
        """As often as the sampler's page does."""
        routes = ["health", "draws/table?folder=posterior"]
        for route in itertools.cycle([*routes, "draws/plots?folder=posterior&leaf=0&other_leaf=1"]):
            server.http.get(f"/api/runs/{run_id}/{route}").raise_for_status()
            if done.wait(0.5):
                return

    with runs.writer(server) as writer:
        writer.commit(1, block)
        asking = threading.Thread(target=ask if watched else str, args=[writer.id])
        asking.start()
        start = time.perf_counter()
        for frame in range(1, INGEST_FRAMES):
            later = type(block)(block.series, (step + frame * FRAME_STEPS, *rest))
            (writer.send if frame % 10 else writer.commit)(frame + 1, later)
        writer.commit(INGEST_FRAMES + 1, ending=wire.FINISHED)
        seconds = time.perf_counter() - start
    done.set()
    asking.join()
    runs.health(server, writer.id)  # so that no work is left over for the next contender
    server.http.delete(f"/api/runs/{writer.id}").raise_for_status()
    return seconds


def ingest(server):
    contenders = {watched: lambda w=watched: ingest_seconds(server, w) for watched in (False, True)}
    found = interleaved(contenders, repeats=3)
    ratio, rows = found.ratio(True, False), INGEST_FRAMES * FRAME_STEPS * CHAINS
    measured = f"{ratio:.2f}× the time unasked ({rows / found.median(False):,.0f} rows/s)"
    yield line("ingest at full speed, with diagnostics asked for", measured, "≤ 1.1×", ratio <= 1.1)


def measure(server):
    yield from ingest(server)
    yield from heaps(server)
