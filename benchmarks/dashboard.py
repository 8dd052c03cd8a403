"""How soon the dashboard shows and zooms a large run, beside a small one and TensorBoard."""

import gzip
import json
import shutil
import time
from collections import defaultdict

import numpy as np

from benchmarks import rival
from benchmarks.browsing import visit, zoom
from benchmarks.method import Results, line

from harness import runs
from harness.browser import chromium
from harness.charts import Chart
from harness.processes import ROOT

REPEATS = 7
SMALL, RIVAL, LARGE = 10_000, 1_000_000, 10_000_000
AREA = "document.querySelector('.area')"
DRAWN = f"{AREA}?.ariaBusy === 'false'"
ZOOMS = 3
ZOOM_SHARE = 0.05


def rounds(contenders, repeats=REPEATS):
    """Each contender gives several figures by name. They take turns; the first turn is unused."""
    results = defaultdict(list)
    for turn in range(repeats + 1):
        for who, contender in contenders.items():
            for what, figure in contender().items():
                if turn:
                    results[who, what].append(figure)
    return Results(results)


def series(length):
    """A noisy curve with one spike, in its middle."""
    noise = np.random.default_rng(0).normal(size=length) / 10
    values = np.float32(np.sin(np.linspace(0, 30, length)) + noise)
    values[length // 2] = 9
    return values


def store_series(server, length):
    values, steps = series(length), np.arange(length)
    parts = [slice(start, start + RIVAL) for start in range(0, length, RIVAL)]
    run_id = runs.store(server, *(runs.rows(steps[part], values[part]) for part in parts))
    runs.health(server, run_id)
    return run_id


def ours(browser, server, run_id, length):
    whole = f"document.querySelector('.rows')?.textContent === '{length:,} rows' && {DRAWN}"
    with visit(browser, f"{server.url}/runs/{run_id}", whole) as page:
        chart, found = Chart(page, "x"), {"first": page.shown}
        for level in range(ZOOMS):
            left, right = chart.range("x")
            moved = f"{AREA}.dataset.x !== '{chart.area.get_attribute('data-x')}'"
            middle = (length // 2 - left) / (right - left)
            times = zoom(page, chart.area, middle, ZOOM_SHARE, moved, f"{moved} && {DRAWN}")
            found[f"moved {level}"], found[f"sharp {level}"] = times
            assert chart.inked(length // 2, 8.9), "the spike is lost"
    return found


def theirs(browser, url):
    with visit(browser, url, rival.shows(RIVAL)) as page:
        page.evaluate(f"() => {{ window.grid = {rival.GRID} }}")
        area = page.locator(rival.AREA).first
        (moved,) = zoom(page, area, 0.5, ZOOM_SHARE, f"{rival.GRID} !== grid")
        return {"first": page.shown, "moved 0": moved}


def cold(browser, server, run_id):
    """From the start of a server that has no digest, to the first chart and to the whole one."""
    server.stop()
    shutil.rmtree(server.store / ".cache")
    started = time.perf_counter()
    server.start()
    starting = time.perf_counter() - started
    with visit(browser, f"{server.url}/runs/{run_id}", AREA) as page:
        return starting + page.shown / 1e3, starting + page.evaluate(f"when(() => {DRAWN})") / 1e3


def long_series(browser, server):
    ids = {length: store_series(server, length) for length in (SMALL, LARGE)}
    rival.write(logs := server.store.parent / "tensorboard", series(RIVAL))
    with rival.serving(logs, RIVAL) as (url, starting):
        contenders = {n: lambda n=n: ours(browser, server, ids[n], n) for n in ids}
        found = rounds(contenders | {"rival": lambda: theirs(browser, url)})

    def compare(work, own, other, whose, limit):
        ratio = found.ratio((LARGE, own), other)
        measured = f"{found.median((LARGE, own)):.0f} ms, {ratio:.2f}× {whose}"
        target = "≤ 2×" if limit == 2 else "< 1×"
        return line(work, f"{measured} ({found.median(other):.0f} ms)", target, ratio <= limit)

    first, board, small = (
        "first chart of 10 million points",
        "TensorBoard's 1 million",
        "10 thousand",
    )
    yield compare(first, "first", ("rival", "first"), board, 1)
    yield compare(first, "first", (SMALL, "first"), small, 2)
    yield compare("zoom, until it shows", "moved 0", ("rival", "moved 0"), board, 1)
    yield compare("zoom, until it has its new points", "sharp 0", ("rival", "moved 0"), board, 1)
    for level in range(ZOOMS):
        work = f"zoom to {ZOOM_SHARE ** -(level + 1):,.0f}×, until it has its new points"
        yield compare(work, f"sharp {level}", (SMALL, f"sharp {level}"), small, 2)
    begun, whole = cold(browser, server, ids[LARGE])
    other = starting + found.median(("rival", "first")) / 1e3
    measured = f"begun after {begun:.1f} s, whole after {whole:.1f} s; {board} after {other:.1f} s"
    yield line(
        "the same chart, from the server's start, with no cache", measured, "sooner", whole < other
    )


def use(browser, url, ready, act):
    """The time to open a page and to act on it, its longest task, and the most that it asks for."""
    with visit(browser, url, ready) as page:
        started = page.evaluate("performance.now()")
        done = page.evaluate(f"when(() => {act(page)})")
        panels = page.locator(".area").count()
        longest = page.evaluate("longest")
        return {"open": page.shown, "act": done - started, "longest": longest, "panels": panels}


def crowd(work, acting, small, large):
    found = rounds({"small": small, "large": large}, repeats=5)

    def figure(what):
        ratio = found.ratio(("large", what), ("small", what))
        return f"{found.median(('large', what)):.0f} ms ({ratio:.1f}×)"

    longest, panels = max(found["large", "longest"]), max(found["large", "panels"])
    tasks = f"longest task {longest:.0f} ms" if longest else "no task of 50 ms"
    measured = f"opens in {figure('open')}, {acting} in {figure('act')}; {tasks}"
    measured += f"; {panels} charts subscribed" if panels else ""
    return line(work, measured, "no task over 200 ms", longest < 200)


def many_leaves(browser, server):
    def search(page):
        page.get_by_label("Search leaves").fill("leaf9 ")
        return f"document.querySelector('figure').ariaLabel === 'leaf9' && {DRAWN}"

    def scrolled(page):
        page.get_by_label("Chain", exact=True).press("End")
        return f"!document.querySelector('.legend').textContent.startsWith('0:') && {DRAWN}"

    def leaves(count):
        tree = {f"leaf{n}": series(100) for n in range(count)}
        return runs.store(server, runs.rows(range(100), tree))

    def chains(count):
        return runs.store(server, runs.draws({"x": series(count * 1000).reshape(count, 1000)}, "x"))

    for work, acting, store, few, act in [
        ("1,000 leaves, against 10", "searches", leaves, 10, search),
        ("1,000 chains of 1,000 steps, against 16", "changes chains", chains, 16, scrolled),
    ]:
        urls = [f"{server.url}/runs/{store(count)}" for count in (few, 1000)]
        yield crowd(work, acting, *(lambda u=u, act=act: use(browser, u, DRAWN, act) for u in urls))


def large_matrix(browser, server):
    values = np.random.default_rng(0).random((1, 4096, 4096), "f4")
    run_id = runs.store(server, runs.rows([0], values))
    runs.health(server, run_id)

    def look():
        with visit(browser, f"{server.url}/runs/{run_id}#view=leaf&leaf=x:0", DRAWN) as page:
            chart = Chart(page, "Values")
            exact = f"{DRAWN} && !document.querySelector('.note').textContent.includes('extreme')"
            (zoomed,) = zoom(
                page, chart.area, 0.5, ZOOM_SHARE, f"{AREA}.dataset.y !== '4096 0' && {DRAWN}"
            )
            chart.drag((2040, 2000), (2060, 2090))
            page.evaluate(f"when(() => {exact})")
            chart.hover(2050.5, 2050.5)
            assert chart.reading.inner_text().endswith(f"= {values[0, 2050, 2050]!s}")
            return {"open": page.shown, "zoom": zoomed}

    found = rounds({"": look}, repeats=3)
    opening, zooming = (found.median(("", what)) for what in ("open", "zoom"))
    measured = f"opens in {opening:.0f} ms, zooms in {zooming:.0f} ms"
    yield line("a 4096 × 4096 matrix", measured, "zooms to exact values", True)


def many_runs(browser, server):
    few = type(server)(server.store.parent / "few").start()
    try:
        for each, count in [(few, 50), (server, 2000)]:
            _copy_run(each, count)

        def search(page):
            page.get_by_label("Search runs").fill("seed=7")
            return "document.querySelectorAll('.runs .name').length === 1"

        listed = "document.querySelectorAll('.runs .name').length === 50"
        pair = (lambda s=s: use(browser, s.url, listed, search) for s in (few, server))
        yield crowd("2,000 runs, against 50", "searches", *pair)
    finally:
        few.kill()


def _copy_run(server, count):
    original = server.store / runs.store(server, runs.rows(range(100), series(100)))
    record = json.loads((original / "zarr.json").read_text())
    for seed in range(count):
        copy = shutil.copytree(original, server.store.parent / "copy")
        config = {"seed": seed, "optimiser": {"name": "adam", "lr": 10 ** -(seed % 5)}}
        record["attributes"] |= {"name": f"run {seed}", "config": config}
        (copy / "zarr.json").write_text(json.dumps(record))
        copy.rename(server.store / f"copy-{seed}")


def bundle():
    files = (ROOT / "monitor_server/static").rglob("*")
    files = (path for path in files if path.is_file() and "swagger" not in path.name)
    size = sum(len(gzip.compress(path.read_bytes())) for path in files) / 1e3
    return line(
        "the bundle, gzipped, without the API page's viewer",
        f"{size:.0f} KB",
        "< 200 KB",
        size < 200,
    )


def measure(server):
    with chromium() as browser:
        for part in (long_series, many_leaves, large_matrix, many_runs):
            yield from part(browser, server)
    yield bundle()
