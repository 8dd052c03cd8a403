"""Judges a sampler of 100,000 parameters, against ArviZ's summary of a part of it."""

import json
import subprocess
import sys
import time

import arviz
import numpy as np

from benchmarks.method import line

from harness import runs, wire
from harness.processes import environment

CHAINS, DRAWS, ELEMENTS, PART, FAULTY = 4, 1000, 100_000, 500, 77_777
RHO = 0.3

JUDGE = """
import json, sys, time
import monitor_client as mc
start = time.perf_counter()
found = [each.text for each in mc.findings(sys.argv[1])]
seconds = time.perf_counter() - start
peak = [int(row.split()[1]) for row in open("/proc/self/status") if row.startswith("VmHWM")]
print(json.dumps([seconds, peak[0] / 2**10, found]))
"""


def record(server):
    """Returns the run's folder, and the draws of its first elements."""
    luck, part = np.random.default_rng(0), []
    noise = lambda: luck.standard_normal((CHAINS, ELEMENTS), np.float32)
    state = noise()
    with runs.writer(server) as sender:
        for step in range(DRAWS):
            state = RHO * state + (1 - RHO**2) ** 0.5 * noise()
            draw = state.copy()
            draw[0, FAULTY] += 1
            part.append(draw[:, :PART].copy())
            rows = runs.rows([step] * CHAINS, {"z": draw}, "posterior", np.arange(CHAINS))
            (sender.commit if step % 20 == 19 else sender.send)(step + 1, rows)
        sender.commit(DRAWS + 1, ending=wire.FINISHED, time=time.time())
    return server.store / sender.id, np.stack(part, axis=1)


def measure(server):
    folder, part = record(server)
    server.kill()  # or it would examine the run meanwhile
    data = arviz.convert_to_dataset({"z": part})
    arviz.summary(data.isel(z_dim_0=slice(2)))
    start = time.perf_counter()
    arviz.summary(data)
    theirs = (time.perf_counter() - start) * ELEMENTS / PART
    command = [sys.executable, "-c", JUDGE, folder]
    seconds, peak, found = json.loads(subprocess.check_output(command, env=environment()))
    assert f"z[{FAULTY}]" in found[0], found
    work = f"findings of {ELEMENTS:,} parameters × {CHAINS} chains × {DRAWS:,} draws"
    against = f"{theirs / seconds:.0f}× faster than az.summary ({theirs:.0f} s, from {PART})"
    yield line(work, f"{seconds:.1f} s, {against}", "≥ 40×", theirs >= 40 * seconds)
    yield line("the same, peak memory", f"{peak:.0f} MiB", "< 1 GiB", peak < 1024)
