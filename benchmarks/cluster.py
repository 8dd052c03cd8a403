"""Storing in a bucket, beside storing on local disk. SeaweedFS and Valkey share this machine."""

import os
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import obstore
import psutil
import zarr
from zarr.storage import ObjectStore

import monitor_client as mc
from benchmarks import loops
from benchmarks.method import interleaved, line
from benchmarks.scaling import peak_mib

from harness import wire
from harness.processes import Server
from harness.proxy import Proxy
from harness.services import BUCKET, Seaweed, Valkey

SCALARS = 3_000_000
LARGE_ROWS = 192
WRITERS, COMMITS = 20, 5
REPEATS = 3
STORE = f"s3://{BUCKET}/benchmark"


def rate(server, open_group, rows, loop, leader=None):
    """Rows a second, until all are acknowledged. ``leader`` gets the run's lease first."""
    with ExitStack() as stack:
        held = stack.enter_context(wire.Wire(leader)).id if leader else None
        with mc.run("benchmark", server=server.url, resume=held) as run:
            run.flush()
            start = time.perf_counter()
            loop()
            run.flush()
            took = time.perf_counter() - start
    stored = sum(len(series["step"][:]) for _, series in open_group(run.id).groups())
    assert stored == rows, f"{stored} rows were stored, not {rows}"
    server.http.delete(f"/api/runs/{run.id}").raise_for_status()
    return rows / took


def commit_cost(server):
    """The server's CPU seconds for each commit of one scalar, with many runs open."""
    process = psutil.Process(server.process.popen.pid)
    with ExitStack() as stack:
        writers = [stack.enter_context(wire.Wire(server)) for _ in range(WRITERS)]
        for number in range(1, COMMITS + 2):
            if number == 2:  # the first makes the arrays
                before = sum(process.cpu_times()[:2])
            for writer in writers:
                writer.commit(number, wire.block([number]))
        spent = sum(process.cpu_times()[:2]) - before
        for writer in writers:
            writer.commit(COMMITS + 2, ending=wire.FINISHED)
    return spent / WRITERS / COMMITS


def requests_for_a_commit(server, proxy):
    """To S3, for an ordinary commit of one scalar."""
    with wire.Wire(server) as writer:
        for number in (1, 2):
            proxy.requests.clear()
            writer.send(number, wire.block([number]))
            writer.receipt(lambda receipt: receipt.acked == number)  # noqa: B023
        verbs = [request.split()[0].decode() for request in proxy.requests]
    return ", ".join(f"{verbs.count(verb)} {verb}" for verb in sorted(set(verbs)))


def measure(server):
    folder = server.store.parent
    with ExitStack() as stack:
        seaweed = stack.enter_context(Seaweed(folder / "seaweed"))
        valkey = stack.enter_context(Valkey(folder / "valkey"))

        def start(name, store=STORE, port=None):
            member = Server(
                folder / name, "--valkey", valkey.url, store=store, env=seaweed.settings(port)
            )
            stack.callback(member.kill)
            return member.start()

        def in_bucket(run_id):
            return zarr.open_group(ObjectStore(seaweed.objects(f"{STORE}/{run_id}")), mode="r")

        def on_disk(run_id):
            return zarr.open_group(server.store / run_id, mode="r")

        def plain_puts():
            objects, row = seaweed.objects(), os.urandom(4 * int(np.prod(loops.LARGE_SHAPE)))
            begun = time.perf_counter()
            for step in range(LARGE_ROWS):
                obstore.put(objects, f"plain/{step}", row)
            return LARGE_ROWS / (time.perf_counter() - begun)

        near, far = start("near"), start("far")
        for work, unit, rows, loop in [
            ("scalars", "rows/s", SCALARS, loops.scalars(SCALARS)),
            ("1 MiB rows", "MiB/s", LARGE_ROWS, loops.large_rows(LARGE_ROWS)),
        ]:
            contenders = {
                "disk": partial(rate, server, on_disk, rows, loop),
                "bucket": partial(rate, near, in_bucket, rows, loop),
                "relayed": partial(rate, near, in_bucket, rows, loop, leader=far),
                **({"plain": plain_puts} if rows == LARGE_ROWS else {}),
            }
            rates = interleaved(contenders, REPEATS)
            said = {
                name: f"{rates.median(name):,.0f} {unit}, {rates.ratio(name, 'disk'):.2f}×"
                for name in rates
            }
            disk = f"local disk's {rates.median('disk'):,.0f}"
            plain = f"; plain PUTs in turn {rates.median('plain'):.0f}" if "plain" in rates else ""
            yield line(f"{work}, to a bucket", f"{said['bucket']} {disk}{plain}")
            yield line(f"{work}, relayed by another server", f"{said['relayed']} {disk}")

        costs = {"disk": commit_cost(server), "bucket": commit_cost(near)}
        measured = (
            f"{1000 * costs['bucket']:.0f} ms, {costs['bucket'] / costs['disk']:.1f}× "
            f"local disk's {1000 * costs['disk']:.0f}"
        )
        yield line("the server's CPU for a flush of one scalar to a bucket", measured)
        proxy = stack.enter_context(Proxy(seaweed.port))
        counted = start("counted", f"{STORE}-counted", proxy.port)
        yield line("requests for a commit of one scalar", requests_for_a_commit(counted, proxy))
        peaks = [peak_mib(each.process) for each in (near, server)]
        yield line(
            "the server's peak memory in all this",
            f"{peaks[0]:.0f} MiB; on local disk {peaks[1]:.0f}",
        )
