"""Many names, many runs, slow runs and large labels, and reading them back."""

import json
import logging
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count

import numpy as np
import psutil
import tensorboardX
import zarr

import monitor_client as mc
from benchmarks import loops, peers
from benchmarks.method import counted_run, interleaved, line
from benchmarks.storing import rate_of_peer, stored_in

from harness import runs
from harness.processes import Server, cli, until

NAMES, STEPS = 500, 20
RUNS, RUN_STEPS = 20, 100
MOST_NAMES, RUNS_AT_ONCE = 4096, 100
ROWS = 5_000_000
NUMBERS, PEER_NUMBERS = 200_000, 20_000
LISTED, SEARCHED = 1000, 20_000
SEARCHES = ["lr<0.01 loss<0.5", "adam", "loss<0.1", "lr=0.1", "sgd or seed>100"]
TRICKLE_SECONDS = 100
REPEATS = 3


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def typical(function, *arguments):
    return interleaved({0: partial(timed, function, *arguments)}, REPEATS).median(0)


def within(work, seconds, most):
    return line(work, f"{seconds:.2f} s", f"≤ {most} s", seconds <= most)


def log_to_us(run_count, names, steps):
    for _ in range(run_count):
        with mc.run() as run:
            for step in range(steps):
                for name in range(names):
                    mc.snapshot(f"loss/{name}", 1 / (1 + step), step)
    return run


def log_to_peer(folder, run_count, names, steps):
    for _ in range(run_count):
        with tensorboardX.SummaryWriter(str(folder / str(time.time_ns()))) as writer:
            for step in range(steps):
                for name in range(names):
                    writer.add_scalar(f"loss/{name}", 1 / (1 + step), step)


def beside_peer(server, work, *size):
    contenders = {
        "ours": partial(timed, log_to_us, *size),
        "peer": partial(timed, log_to_peer, server.store.parent / "peer", *size),
    }
    took = interleaved(contenders, REPEATS)
    ratio = took.ratio("ours", "peer")
    measured = f"{took.median('ours'):.2f} s, {ratio:.1f}× tensorboardX ({took.median('peer'):.2f})"
    return line(work, measured, "≤ 3×", ratio <= 3)


def many_names(server):
    yield beside_peer(server, f"{NAMES} names × {STEPS} steps, until closed", 1, NAMES, STEPS)
    run = log_to_us(1, NAMES, STEPS)
    runs.health(server, run.id)

    def load(source):
        tree = mc.open_run(source).load()
        assert sum(node["value"].size for node in tree.children.values()) == NAMES * STEPS

    yield within("`open_run(...).load()` of those", typical(load, server.store / run.id), 1)
    yield within("the same, by address", typical(load, run.url), 2)


def crowds(server):
    def many_runs():
        with ExitStack() as stack:
            opened = []
            for _ in range(RUNS_AT_ONCE):
                opened.append(stack.enter_context(mc.run()))
                mc.snapshot("loss", 1.0, 0)
        return opened

    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("jax_monitor").addHandler(handler)
    for work, record in [
        (f"{MOST_NAMES:,} names, until closed", lambda: [log_to_us(1, MOST_NAMES, STEPS)]),
        (f"{RUNS_AT_ONCE} runs at once, until closed", many_runs),
    ]:
        start, closed = time.perf_counter(), record()
        took = time.perf_counter() - start
        statuses = {server.run(run.id)["status"] for run in closed}
        met = statuses == {"finished"} and not any("stalled" in text for text in said)
        yield line(work, f"{took:.1f} s, {' and '.join(statuses)}", "finished, with no stall", met)
        runs.health(server, closed[0].id)


def written(server):
    """The bytes that it has handed to the disk, in whole blocks."""
    return psutil.Process(server.process.popen.pid).io_counters().write_bytes


def trickle(folder, first_rows):
    """Bytes a day, between the last commits of a run that gets ten rows a second."""
    server, noise, marks = Server(folder).start(), np.random.default_rng(0), {}

    def rows(start, stop):
        seconds = np.arange(start, stop) / 10 + noise.random(stop - start) / 100
        return runs.rows(range(start, stop), noise.random(stop - start), seconds=seconds)

    try:
        with runs.writer(server) as writer:
            writer.commit(1, rows(0, first_rows))
            began = time.monotonic()
            for second in range(1, TRICKLE_SECONDS):
                writer.send(second + 1, rows(at := first_rows + 10 * (second - 1), at + 10))
                time.sleep(max(0, began + second - time.monotonic()))
                record = server.store / writer.id / "zarr.json"
                if second > TRICKLE_SECONDS / 5:
                    marks.setdefault(record.stat().st_mtime, written(server))
    finally:
        server.kill()
    (start, before), *_, (end, after) = list(marks.items())[1:]
    return (after - before) / (end - start) * 86_400


def bulky(server):
    def cost(size):
        with mc.run(config={f"setting {n}": n for n in range(size // 5)}) as run:
            labels = [f"the label {n:020}" for n in range(size)]
            mc.describe("other", dims={"": ["site"]}, coords={"site": labels})
            mc.snapshot("other", np.zeros(size), 0)
            costs = []
            for step in range(20):
                before = written(server)
                mc.snapshot("loss", 1.0, step)
                costs.append((timed(run.flush), written(server) - before))
        return np.median(costs, axis=0)

    (seconds, few), (slower, many) = cost(1), cost(100_000)
    measured = (
        f"{many / 1000:.0f} kB in {slower * 1000:.0f} ms; "
        f"without them, {few / 1000:.0f} kB in {seconds * 1000:.0f} ms"
    )
    work = "a commit of one row, with 3.3 MB of labels and 0.5 MB of config"
    yield line(work, measured, "the same bytes", many <= 1.1 * few)


def long_run(server):
    with counted_run(server, ROWS) as run:
        loops.scalars(ROWS)()
    runs.health(server, run.id)
    folder = server.store / run.id
    plain = lambda: [array[:] for _, array in zarr.open_group(folder / "x", mode="r").arrays()]
    ours = lambda: mc.open_run(folder).load()
    took = interleaved({"ours": partial(timed, ours), "Zarr": partial(timed, plain)}, REPEATS)
    ratio = took.ratio("ours", "Zarr")
    measured = f"{took.median('ours'):.2f} s, {ratio:.1f}× plain Zarr"
    yield line("`open_run(...).load()`, 5 million rows", measured, "≤ 2×", ratio <= 2)
    file = server.store.parent / "rows.csv"
    yield within(
        "the same as CSV", timed(lambda: cli("export", folder, file).check_returncode()), 6
    )


def numbers(server):
    values = np.random.default_rng(0).random(NUMBERS).tolist()

    def loop():
        for step, value in enumerate(values):
            mc.snapshot("x", value, step)

    contenders = {
        "ours": lambda: NUMBERS / stored_in(server, NUMBERS, loop),
        "peer": partial(rate_of_peer, server, peers.to_tensorboard, values[:PEER_NUMBERS]),
    }
    rates = interleaved(contenders, REPEATS)
    lead = rates.ratio("ours", "peer")
    measured = f"{rates.median('ours'):,.0f} rows/s, {lead:.1f}× tensorboardX"
    yield line("a number from Python, until stored", measured, "≥ 5×", lead >= 5)


def many_stored(folder):
    """Each run has a record of its own, and links to the same rows and verdict."""
    server, seeds, noise = Server(folder).start(), count(), np.random.default_rng(0)
    original = server.store / runs.store(server, runs.rows(range(100), noise.random(100), "loss"))
    record = json.loads((original / "zarr.json").read_text())
    notes = server.store / ".notes/runs" / original.name
    until((notes / "health").exists)

    def add(copies):
        for loss, seed in zip(noise.random(copies).tolist(), seeds, strict=False):
            config = {"seed": seed, "optimiser": {"name": "adam", "lr": 10 ** -(seed % 5)}}
            config |= {f"setting {n}": n for n in range(12)}
            record["attributes"] |= {"name": f"run {seed}", "config": config}
            record["attributes"]["commit"]["results"] = {"loss": [loss, loss, 9]}
            (copy := server.store / f"copy-{seed}").mkdir()
            (copy / "zarr.json").write_text(json.dumps(record))
            os.symlink(original / "loss", copy / "loss")
            os.symlink(notes, notes.with_name(copy.name))

    def listed(*where):
        assert len(cli("runs", *where).stdout.splitlines()) == 1 + LISTED

    def search(query):
        return server.http.get("/api/search", params={"query": query}).raise_for_status().json()

    try:
        add(LISTED - 1)
        work = f"`jax-monitor runs`, {LISTED:,} runs"
        yield within(work, typical(listed, "--store", server.store), 0.5)
        yield within("the same, from a server", typical(listed, "--server", server.url), 0.5)
        add(SEARCHED - LISTED)
        assert search("run loss<1")["matches"] == SEARCHED - 1
        took = statistics.median(timed(search, query) for query in SEARCHES)
        yield within(f"a search of {SEARCHED:,} runs", took, 0.3)
    finally:
        server.kill()


def measure(server):
    folder = server.store.parent
    starts = {"slow from its start": 10, "with a chunk of 65,536 half full": 32_768}
    with ThreadPoolExecutor() as pool:  # they take long, and are all but idle
        days = {how: pool.submit(trickle, folder / str(n), n) for how, n in starts.items()}
        yield from long_run(server)
        yield from many_names(server)
        yield beside_peer(server, f"{RUNS} runs of {RUN_STEPS} steps", RUNS, 1, RUN_STEPS)
        yield from numbers(server)
        yield from bulky(server)
        yield from crowds(server)
        yield from many_stored(folder / "many")
        for how, day in days.items():
            total = day.result() / 1e9
            yield line(f"10 scalars a second, {how}", f"{total:.2f} GB a day", "≤ 1 GB", total <= 1)
