"""How soon the page sorts thousands of runs, and draws a sweep in groups beside TensorBoard."""

import json
import shutil

import numpy as np

from benchmarks import rival
from benchmarks.browsing import visit
from benchmarks.dashboard import DRAWN, rounds, series
from benchmarks.method import line

from harness import runs
from harness.browser import chromium

FEW, MANY = 50, 2000
GROUPS, SEEDS, STEPS = 10, 10, 100_000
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
    first, times = "document.querySelector('.runs .name')?.textContent", []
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


def measure(server):
    with chromium() as browser:
        for part in (sorting, drawing):
            yield from part(browser, server)
