"""How soon the page sorts thousands of runs, and draws a sweep in groups beside TensorBoard."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np

import monitor_client as mc
from benchmarks import rival
from benchmarks.browsing import visit
from benchmarks.dashboard import DRAWN, rounds, series
from benchmarks.method import line

from harness import runs
from harness.browser import chromium

FEW, MANY = 50, 2000
GROUPS, SEEDS, STEPS = 10, 10, 100_000
LANES, RATES, LANE_STEPS = 1024, 32, 10_000
SORTS = 6
SETTLED = "document.querySelector('.runs')?.ariaBusy === 'false'"


def copy_runs(server, count):
    """Each has a result of its own, and has been judged, as if this server had recorded it."""
    run_id = runs.store(server, runs.rows(range(100), series(100), "loss"))
    runs.health(server, run_id)
    server.stop()
    original, notes = server.store / run_id, server.store / ".notes/runs"
    record = json.loads((original / "zarr.json").read_text())
    for seed, loss in enumerate(np.random.default_rng(0).random(count).tolist()):
        copy = shutil.copytree(original, server.store / f"copy-{seed}")
        shutil.copytree(notes / run_id, notes / copy.name)
        config = {"seed": seed, "optimiser": {"name": "adam", "lr": 10 ** -(seed % 5)}}
        record["attributes"] |= {"name": f"run {seed}", "config": config}
        record["attributes"]["commit"]["results"] = {"loss": [loss, loss, 9]}
        (copy / "zarr.json").write_text(json.dumps(record))
    shutil.rmtree(original)
    server.start()


def sort(browser, url):
    """From a click on the header to the frame that shows another run first."""
    first, times = "document.querySelector('.runs tbody tr')?.textContent", []
    with visit(browser, url, SETTLED) as page:
        for _ in range(SORTS):
            moved = f"{first} !== {page.evaluate(first)!r} && {SETTLED}"
            page.evaluate(f"() => {{ window.sorted = when(() => {moved}) }}")
            page.get_by_role("button", name="loss").click()
            times.append(page.evaluate("sorted.then((time) => time - released)"))
        shown = [float(text) for text in page.locator("td.result").all_inner_texts()]
    assert shown == sorted(shown, reverse=True)
    return {"sort": float(np.median(times))}


def sorting(browser, server):
    servers = {count: type(server)(server.store.parent / str(count)) for count in (FEW, MANY)}
    try:
        for count, each in servers.items():
            copy_runs(each.start(), count)
        found = rounds({n: lambda s=s: sort(browser, s.url) for n, s in servers.items()}, repeats=5)
    finally:
        for each in servers.values():
            each.kill()
    ratio = found.ratio((MANY, "sort"), (FEW, "sort"))
    many, few = (found.median((count, "sort")) for count in (MANY, FEW))
    measured = f"{many:.0f} ms, {ratio:.2f}× {FEW} runs ({few:.0f} ms)"
    yield line(f"sorting {MANY:,} runs by a result", measured, "< 2×", ratio < 2)


def drawing(browser, server):
    count, values, names = GROUPS * SEEDS, series(STEPS), []
    logs = server.store.parent / "tensorboard"
    logs.mkdir()
    rival.write(events := server.store.parent / "events", values)
    for number in range(count):
        config = {"rate": number // SEEDS, "seed": number % SEEDS}
        block = runs.rows(range(STEPS), values + np.float32(number / SEEDS))
        runs.health(server, runs.store(server, block, name="train", config=config))
        names.append(shutil.copytree(events, logs / f"run{number}").name)

    def ours(cached=True):
        if not cached:
            server.stop()
            shutil.rmtree(server.store / ".cache")
            server.start()
        drawn = f"{DRAWN} && document.querySelectorAll('.legend button').length === {GROUPS}"
        with visit(browser, f"{server.url}/#view=compare&group=*", drawn) as page:
            assert f"{count} runs in {GROUPS} groups" in page.locator("h1").inner_text()
            return {"first": page.shown}

    with rival.serving(logs, STEPS, names) as (url, starting):

        def theirs():
            with visit(browser, url, rival.shows(STEPS, count)) as page:
                return {"first": page.shown}

        found = rounds({"ours": ours, "rival": theirs}, repeats=3)
    own, other = (found.median((who, "first")) for who in ("ours", "rival"))
    ratio = found.ratio(("ours", "first"), ("rival", "first"))
    work = f"{count} runs of {STEPS:,} steps, drawn as {GROUPS} groups"
    measured = f"{own:.0f} ms, {ratio:.2f}× TensorBoard drawing them singly ({other:.0f} ms)"
    yield line(work, measured, "< 1×", ratio < 1)
    cold = ours(cached=False)["first"] / 1e3
    measured = f"{cold:.1f} s; TensorBoard takes {starting:.1f} s to start and load them"
    yield line("the same, from a server that has just started with no cache", measured)


def lanes(browser, server):
    """A sweep under vmap, from the moment at which its server has judged it."""
    server = type(server)(server.store.parent / "lanes").start()
    rates, seeds = np.meshgrid(np.logspace(-4, -1, RATES), np.arange(LANES // RATES), indexing="ij")
    noise = np.random.default_rng(0).random(LANES, np.float32)

    def step(_, i):
        mc.snapshot("loss", noise + 1 / (1 + rates.ravel() * i), i, chain=jnp.arange(LANES))
        return None, None

    try:
        with mc.run(server=server.url, chains={"lr": rates, "seed": seeds}) as run:
            jax.jit(mc.buffered(lambda: jax.lax.scan(step, None, jnp.arange(LANE_STEPS))))()
        runs.health(server, run.id)
        drawn = f"{DRAWN} && document.querySelectorAll('.legend button').length === {RATES}"
        listed = f"{SETTLED} && document.querySelectorAll('.runs tbody tr').length > 1"
        views = {
            "listed by a result": (f"{server.url}/#lanes=1&order=loss.last", listed),
            f"drawn as {RATES} groups in Compare": (
                f"{server.url}/#view=compare&lanes=1&group=*",
                drawn,
            ),
            f"drawn as {RATES} groups on the run's page": (run.url, drawn),
        }
        work = f"{LANES:,} lanes of {LANE_STEPS:,} steps"
        for name, (url, ready) in views.items():
            times = []
            for _ in range(4):
                with visit(browser, url, ready) as page:
                    times.append(page.shown)
            first, later = times[0], float(np.median(times[1:]))
            measured = f"{first:.0f} ms at the first visit, then {later:.0f} ms"
            yield line(f"{work}, {name}", measured, "< 1 s", max(first, later) < 1000)
        again = sort(browser, f"{server.url}/#lanes=1")["sort"]
        yield line(f"{work}, sorted by a click", f"{again:.0f} ms", "< 1 s", again < 1000)
    finally:
        server.kill()


def measure(server):
    with chromium() as browser:
        for part in (sorting, drawing, lanes):
            yield from part(browser, server)
