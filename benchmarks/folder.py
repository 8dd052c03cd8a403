"""Recording into a folder with ``store=``, and what that asks of a shared file system."""

import shutil
import time
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import zarr
from jax import lax

import monitor_client as mc
from benchmarks.method import interleaved, line, seconds

from harness import wire
from harness.processes import Process, Server, until

STEPS, REPEATS = 20_000, 9
LIVE, ENDED = 100, 10_000
WINDOW_SECONDS = 20

COUNT = """
import atexit, os, sys, threading, time
def count(root, log, calls=[0]):
    def note(path):
        calls[0] += isinstance(path, str | os.PathLike) and os.fspath(path).startswith(root)
    def wrap(real):
        return lambda path, **options: (note(path), real(path, **options))[1]
    def report():
        while True:
            with open(f"{log}.{os.getpid()}", "a") as file:
                print(calls[0], file=file)
            time.sleep(0.5)
    os.stat, os.lstat = wrap(os.stat), wrap(os.lstat)
    events = "open os.listdir os.scandir os.rename os.mkdir os.remove os.rmdir os.utime".split()
    sys.addaudithook(lambda event, arguments: event in events and note(arguments[0]))
    threading.Thread(target=report, daemon=True).start()
count(os.environ["COUNTED"], os.environ["COUNTS"])
"""
"""Counts the calls that name a path in the store."""

JOB = f"""
import itertools, time, monitor_client as mc
from monitor_client import job_server
job_server._IGNORE_SIGNALS += {f"; exec({COUNT!r})"!r}
with mc.run(id="job"):
    for step in itertools.count():
        mc.snapshot("train", {{"loss": 1 / (step + 1), "time": time.time()}}, step)
        time.sleep(0.1)
"""

# The others only hold their leases, which is all that a viewer sees of a job between commits.
STAND_INS = """
import sys, time, pathlib
from monitor_core import lease
leases = pathlib.Path(sys.argv[1], ".leases")
address = lease.new_address("job")
held = [lease.Lease(leases / f"live-{n}", address) for n in range(int(sys.argv[2]))]
print("held")
while True:
    news = (lease.look(leases / "job") or lease.Holder(leases, b"", 0)).news
    for each in held:
        each.news = news.replace(b'"job"', b'"%s"' % each.folder.parent.name.encode())
    time.sleep(0.5)
"""

START = """
import sys, time, jax, monitor_client as mc
jax.devices(), mc.run, mc.snapshot
start = time.perf_counter()
with mc.run(id=sys.argv[1]):
    mc.snapshot("x", 1.0, 0)
    print(time.perf_counter() - start)
"""


def measure(server):
    folder = server.store.parent
    yield from loop_cost(server, folder / "own")
    yield from start_cost(server, folder)
    yield from calls(server, folder)


def loop_cost(server, store):
    @jax.jit
    def loop(x):
        def step(x, i):
            mc.snapshot("x", x, i)
            return jnp.tanh(x) + 1, None

        return lax.scan(step, x, jnp.arange(STEPS))[0]

    def into(folder, **target):
        def contender():
            with mc.run("benchmark", **target) as run:
                run.flush()
                took = seconds(loop, jnp.zeros(100))
            assert len(zarr.open_array(folder / run.id / "x" / "step", mode="r")[:]) == STEPS
            return took

        return contender

    took = interleaved({"server": into(server.store), "store": into(store, store=store)}, REPEATS)
    ratio = took.ratio("store", "server")
    work = "a row at every step, with `store=`"
    yield line(work, f"{ratio:.2f}× with a server on the same machine", "≤ 1.05×", ratio <= 1.05)


def start_cost(server, folder):
    def first_row(**settings):
        def contender():
            process = Process(
                folder / "start.py", START, "start", spool=folder / "spool", **settings
            )
            return float(process.finish().stdout)

        return contender

    took = interleaved(
        {"server": first_row(url=server.url), "store": first_row(store=folder / "own")}, 5
    )
    added = took.median("store") - took.median("server")
    measured = f"{took.median('store'):.2f} s; {added:+.2f} s against a running server"
    yield line("`run(id=, store=)` and the first row", measured, "< 1 s", took.median("store") < 1)


def calls(server, folder):
    store, counts = folder / "shared", folder / "counts"
    counted = {"COUNTED": store, "COUNTS": counts}
    original = server.store / wire.store_run(server, wire.block([0]))
    for n in range(ENDED):
        (copy := store / f"ended-{n}").mkdir(parents=True)
        shutil.copy(original / "zarr.json", copy)
        (copy / "x").symlink_to(original / "x")

    def rate(pid, meanwhile=lambda: None):
        total = lambda: int(counts.with_suffix(f".{pid}").read_text().split()[-1])
        before, start = total(), time.monotonic()
        while time.monotonic() < start + WINDOW_SECONDS:
            meanwhile()
            time.sleep(1)
        return (total() - before) / (time.monotonic() - start)

    with ExitStack() as stack:
        job = Process(folder / "job.py", JOB, store=store, spool=folder / "spool", **counted)
        stack.callback(until, lambda: not list(store.glob(".servers/job-*")))  # it ends after it
        stack.callback(job.kill)
        until((store / "job" / "train" / "zarr.json").exists)
        (of_job,) = (int(path.suffix[1:]) for path in folder.glob("counts.*"))
        stack.callback((others := Process(folder / "others.py", STAND_INS, store, LIVE - 1)).kill)
        others.expect("held")
        for n in range(LIVE - 1):
            (store / f"live-{n}").mkdir()
            shutil.copy(store / "job" / "zarr.json", store / f"live-{n}")
        viewer = Server(folder / "viewer", store=store, prelude=COUNT, env=counted).start()
        stack.callback(viewer.kill)
        pid, listed = viewer.process.popen.pid, lambda: viewer.http.get("/api/search").json()
        assert listed()["total"] == LIVE + ENDED
        until(lambda: time.sleep(1) or listed()["health"])

        each = rate(of_job)
        yield line("calls a second by a job, with a series of two scalars", f"{each:.0f}")
        yield line(f"the same by {LIVE} jobs", f"{LIVE * each:,.0f}")
        runs = f"{LIVE} live and {ENDED:,} ended runs"
        yield line(f"by the viewer of {runs}, with no page open", f"{rate(pid):.0f}")
        yield line("the same with the list open", f"{rate(pid, listed):.0f}")

        ages = []

        def follow():
            ages.append(time.time() - viewer.run("job")["updated"])

        ages_in_list, started = [], time.monotonic()
        while time.monotonic() < started + WINDOW_SECONDS / 2:
            (run,) = (run for run in listed()["runs"] if run["id"] == "job")
            ages_in_list.append(time.time() - run["updated"])
            time.sleep(0.2)
        with wire.open_socket(viewer, "api/runs/job/live"):
            yield line("by a job whose page is open", f"{rate(of_job, follow):.0f}")
        for where, worst in [("in the list", max(ages_in_list)), ("on its page", max(ages))]:
            yield line(f"a job's oldest state {where}", f"{worst:.1f} s", "≤ 5 s", worst <= 5)
