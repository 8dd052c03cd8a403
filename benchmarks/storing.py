"""From the loop to acknowledged in Zarr, beside peers that write to a local file."""

import itertools
import os
import shutil
import time
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import rerun
import tensorboardX

from benchmarks import loops
from benchmarks.method import counted_run, interleaved, line

SCALARS, PEER_SCALARS = 5_000_000, 30_000
LARGE_ROWS = 512
REPEATS = 3


def stored_in(server, rows, loop):
    """Seconds until every row is acknowledged."""
    with counted_run(server, rows) as run:
        start = time.perf_counter()
        loop()
        run.flush()
        took = time.perf_counter() - start
    shutil.rmtree(server.store / run.id)
    return took


def to_tensorboard(folder, values):
    with tensorboardX.SummaryWriter(str(folder), max_queue=10_000) as writer:
        for step, value in enumerate(values):
            writer.add_scalar("x", value, step)


def to_trackio(folder, values):
    os.environ.setdefault("TRACKIO_DIR", str(folder.parent / "trackio"))
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    import trackio  # it reads the variables as it loads

    with redirect_stdout(None):
        trackio.init(project=folder.name, embed=False)
        for step, value in enumerate(values):
            trackio.log({"x": value}, step=step)
        trackio.finish()


def to_rerun(kind, folder, values):
    with rerun.RecordingStream("benchmark") as stream:
        stream.save(folder / "rows.rrd")
        for step, value in enumerate(values):
            stream.set_time("step", sequence=step)
            stream.log("x", kind(value))
        stream.flush()
        stream.disconnect()


def to_plain_files(folder, values):
    for step, value in enumerate(values):
        with open(folder / str(step), "wb") as file:
            file.write(value)
            file.flush()
            os.fsync(file.fileno())


def measure(server):
    numbers = itertools.count()

    def peer(write, values):
        folder = server.store.parent / f"peer{next(numbers)}"
        folder.mkdir()
        start = time.perf_counter()
        write(folder, values)
        took = time.perf_counter() - start
        shutil.rmtree(folder)
        return len(values) / took

    values, loop = np.random.default_rng(0).random(PEER_SCALARS).tolist(), loops.scalars(SCALARS)
    peers = {
        "tensorboardX": to_tensorboard,
        "Trackio": to_trackio,
        "Rerun": partial(to_rerun, rerun.Scalars),
    }
    contenders = {name: partial(peer, write, values) for name, write in peers.items()}
    rates = interleaved(
        {"ours": lambda: SCALARS / stored_in(server, SCALARS, loop), **contenders}, REPEATS
    )
    lead = min(rates.ratio("ours", name) for name in peers)
    others = ", ".join(f"{name} {rates.median(name):,.0f}" for name in peers)
    measured = f"{rates.median('ours'):,.0f} rows/s, {lead:.0f}× the fastest of {others}"
    yield line("scalars, to Zarr", measured, "≥ 25×", lead >= 25)

    values = list(np.random.default_rng(0).random((LARGE_ROWS, *loops.LARGE_SHAPE), np.float32))
    loop = loops.large_rows(LARGE_ROWS)
    rates = interleaved(
        {
            "ours": lambda: LARGE_ROWS / stored_in(server, LARGE_ROWS, loop),
            "Rerun": partial(peer, partial(to_rerun, rerun.Tensor), values),
            "files": partial(peer, to_plain_files, values),
        },
        REPEATS,
    )
    lead = rates.ratio("ours", "Rerun")
    measured = (
        f"{rates.median('ours'):.0f} MiB/s, {lead:.2f}× Rerun's {rates.median('Rerun'):.0f}; "
        f"plain files with fsync {rates.median('files'):.0f}"
    )
    yield line("1 MiB rows, to Zarr", measured, "≥ 1×", lead >= 1)
