"""From the loop to acknowledged in Zarr, beside peers that write to a local file."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import rerun

from benchmarks import loops, peers
from benchmarks.method import counted_run, interleaved, line

SCALARS, PEER_SCALARS = 5_000_000, 30_000
LARGE_ROWS = 512
REPEATS = 5


def stored_in(server, rows, loop):
    """Seconds until every row is acknowledged."""
    with counted_run(server, rows) as run:
        start = time.perf_counter()
        loop()
        run.flush()
        took = time.perf_counter() - start
    shutil.rmtree(server.store / run.id)
    return took


def measure(server):
    yield from scalars(server)
    yield from large_rows(server)


def rate_of_peer(server, write, values):
    with tempfile.TemporaryDirectory(dir=server.store.parent, prefix="peer") as folder:
        start = time.perf_counter()
        write(Path(folder), values)
        return len(values) / (time.perf_counter() - start)


def scalars(server):
    peer = partial(rate_of_peer, server)
    values, loop = np.random.default_rng(0).random(PEER_SCALARS).tolist(), loops.scalars(SCALARS)
    contenders = {name: partial(peer, write, values) for name, write in peers.SCALARS.items()}
    rates = interleaved(
        {"ours": lambda: SCALARS / stored_in(server, SCALARS, loop), **contenders}, REPEATS
    )
    lead = min(rates.ratio("ours", name) for name in peers.SCALARS)
    others = ", ".join(f"{name} {rates.median(name):,.0f}" for name in peers.SCALARS)
    measured = f"{rates.median('ours'):,.0f} rows/s, {lead:.0f}× the fastest of {others}"
    yield line(
        "scalars from a compiled loop, to Zarr, against peers' calls from Python",
        measured,
        "≥ 25×",
        lead >= 25,
    )


def large_rows(server):
    peer = partial(rate_of_peer, server)
    values = list(np.random.default_rng(0).random((LARGE_ROWS, *loops.LARGE_SHAPE), np.float32))
    loop = loops.large_rows(LARGE_ROWS)
    rates = interleaved(
        {
            "ours": lambda: LARGE_ROWS / stored_in(server, LARGE_ROWS, loop),
            "Rerun": partial(peer, partial(peers.to_rerun, rerun.Tensor), values),
            "files": partial(peer, peers.to_plain_files, values),
        },
        REPEATS,
    )
    share = rates.ratio("ours", "files")
    measured = (
        f"{rates.median('ours'):.0f} MiB/s, {share:.2f}× plain files with fsync "
        f"({rates.median('files'):.0f}); Rerun, without fsync, {rates.median('Rerun'):.0f}"
    )
    yield line("1 MiB rows, to Zarr", measured, "≥ 0.75×", share >= 0.75)
