"""Old logs, from TensorBoard's files to acknowledged in Zarr, beside TensorBoard's own loading."""

import time
from functools import partial

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboardX import SummaryWriter

import monitor_client as mc
from benchmarks.method import interleaved, line

REPEATS = 5


def scalars(log, steps, tags):
    for step, row in enumerate(np.random.default_rng(0).random((steps, tags)).tolist()):
        for at, value in enumerate(row):
            log.add_scalar(f"train/metric{at}", value, step)


def mixed(log):
    rng = np.random.default_rng(0)
    scalars(log, 5_000, 4)
    for step in range(200):
        log.add_histogram("weights", rng.normal(size=1_000), step)
        log.add_image("samples", rng.integers(0, 256, (3, 64, 64), "u1"), step)
        log.add_text("sample", "a few words " * 20, step)


LOGS = {
    "200,000 scalars under 10 tags": partial(scalars, steps=20_000, tags=10),
    "200,000 scalars under 200 tags": partial(scalars, steps=1_000, tags=200),
    "20,000 scalars, and 200 each of histograms, images and texts": mixed,
}


def loaded_in(reader, folder):
    """With a guidance of 0, it keeps every value."""
    start = time.perf_counter()
    reader.EventAccumulator(str(folder), dict.fromkeys(reader.DEFAULT_SIZE_GUIDANCE, 0)).Reload()
    return time.perf_counter() - start


def imported_in(server, folder):
    start = time.perf_counter()
    (run_id,) = mc.import_runs(folder)
    took = time.perf_counter() - start
    server.http.delete(f"/api/runs/{run_id}").raise_for_status()
    return took


def measure(server):
    for at, (name, write) in enumerate(LOGS.items()):
        with SummaryWriter(str(folder := server.store.parent / f"logs{at}")) as log:
            write(log)
        readers = {"scripts": event_accumulator, "its own server": plugin_event_accumulator}
        contenders = {key: partial(loaded_in, each, folder) for key, each in readers.items()}
        times = interleaved({"ours": partial(imported_in, server, folder), **contenders}, REPEATS)
        lead = min(times.ratio(key, "ours") for key in readers)
        others = ", ".join(f"{times.median(key):.2f} s for {key}" for key in readers)
        measured = f"{times.median('ours'):.2f} s, {lead:.1f}× the faster of {others}"
        yield line(f"import {name}, against TensorBoard's readers", measured, "≥ 1×", lead >= 1)
