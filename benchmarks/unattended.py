"""How soon a NaN is told of on a fresh server, and what unattended examination costs ingest."""

import itertools
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import jax
import jax.numpy as jnp

import monitor_client as mc
from benchmarks import loops
from benchmarks.method import interleaved, line

from harness.browser import chromium
from harness.hooks import Hook
from harness.processes import Process, Server

REPEATS = 5
PARAMETERS, CHAINS, DRAWS = 20_000, 4, 500
SCALARS, LARGE_ROWS = 10_000_000, 512
IDLE = (
    "from monitor_server.diagnostics.checker import HealthChecker\n"
    "from monitor_server.runs.live import Diagnosis\n"
    "HealthChecker.watch = lambda self, run: run.publish(Diagnosis(final=True))"
)
LOOP = f"""
    import itertools, sys, threading, time, numpy as np, monitor_client as mc
    random, told = np.random.default_rng(0), threading.Thread(target=input)
    with mc.run():
        for step in range(int(sys.argv[1])):
            draw = random.standard_normal(({CHAINS}, {PARAMETERS}), np.float32)
            mc.snapshot("posterior", draw, step, chain=np.arange({CHAINS}))
        mc.snapshot("loss", 1.0, 0)
        told.start()
        print("ready")
        for step in itertools.count(1):
            if not told.is_alive():
                print(f"NaN at {{time.time()}};")
            mc.snapshot("loss", 1.0 if told.is_alive() else np.nan, step)
            time.sleep(0.01)
"""
SHOWN = """() => {
    const has = () => [...document.querySelectorAll('.finding')].some((a) => /finite/.test(a.text));
    window.shown = new Promise((resolve) => {
        const look = () => (has() ? resolve(Date.now() / 1000) : setTimeout(look, 20));
        look();
    });
}"""


def latencies(folder, browser, draws):
    """Seconds from the NaN's snapshot. Without a browser, nobody asks the server anything."""
    with ExitStack() as stack:
        hook, pool = stack.enter_context(Hook()), stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(shutil.rmtree, folder)
        server = Server(folder, "--notify", hook.url).start()
        stack.callback(server.kill)
        loop = Process(folder / "loop.py", LOOP, draws, url=server.url, spool=folder / "spool")
        stack.callback(loop.kill)
        loop.expect("ready")
        if page := browser and stack.enter_context(browser.new_page()):
            page.goto(f"{server.url}/runs/{loop.run_id}")
            page.evaluate(SHOWN)
        printed = pool.submit(lambda: loop.expect("found non_finite") and time.time())
        loop.proceed()
        times = {
            "terminal": printed.result(),
            "webhook": hook.expect(loop.run_id, "non_finite")["at"],
        }
        times |= {"page": page.evaluate("shown")} if page else {}
        made = float(loop.expect(r"NaN at (\S+);")[1])
    return {where: when - made for where, when in times.items()}


def sampler():
    def step(i, key):
        key, own = jax.random.split(key)
        draw = jax.random.uniform(own, (CHAINS, PARAMETERS))
        mc.snapshot("posterior", draw, i, chain=jnp.arange(CHAINS))
        return key

    return partial(
        jax.jit(lambda key: jax.lax.fori_loop(0, 2 * DRAWS, step, key)), jax.random.key(0)
    )


def stored_in(server, rows, loop):
    """Seconds until every row is acknowledged."""
    with mc.run("benchmark", server=server.url) as run:
        run.flush()
        start = time.perf_counter()
        loop()
        run.flush()
        took = time.perf_counter() - start
    assert server.run(run.id)["rows"] == rows
    # That ends its examination, which would take a core from the other server's turn.
    server.http.delete(f"/api/runs/{run.id}").raise_for_status()
    return took


def measure(server):
    folders = (server.store.parent / f"fresh{number}" for number in itertools.count())
    beside = f", just after {PARAMETERS:,} parameters × {CHAINS} chains × {DRAWS} draws"
    with chromium() as browser:
        for watcher, draws, work in (
            (None, 0, "a NaN on a fresh server, with no page open"),
            (browser, 0, "the same, with its page open"),
            (browser, DRAWS, f"the same{beside}"),
        ):
            rounds = [latencies(next(folders), watcher, draws) for _ in range(REPEATS)]
            worst = max(max(each.values()) for each in rounds)
            medians = (f"{k} {statistics.median(r[k] for r in rounds):.2f} s" for k in rounds[0])
            yield line(work, f"{', '.join(medians)}; worst {worst:.2f} s", "≤ 3 s", worst <= 3)

    idle = Server(next(folders), prelude=IDLE).start()
    try:
        for work, rows, loop in (
            ("scalars", SCALARS, loops.scalars(SCALARS)),
            ("1 MiB rows", LARGE_ROWS, loops.large_rows(LARGE_ROWS)),
            (f"draws of {PARAMETERS:,} parameters", 2 * DRAWS * CHAINS, sampler()),
        ):
            servers = {"examined": server, "bare": idle}
            contenders = {
                name: partial(stored_in, each, rows, loop) for name, each in servers.items()
            }
            ratio = interleaved(contenders, 2 * REPEATS + 1).ratio("examined")
            measured = f"{ratio:.2f}× the time without"
            yield line(f"{work}, to Zarr, examined meanwhile", measured, "≤ 1.1×", ratio <= 1.1)
    finally:
        idle.kill()
