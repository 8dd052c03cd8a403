"""The processes that the fault test kills."""

import itertools
import os
import struct
import time

import numpy as np

import monitor_client as mc
from monitor_client.protocol import limits
from monitor_server.cli import main


def noise(step, width):
    return np.random.default_rng(step).random(width, np.float32)


def serve(folder, port):
    main(["serve", "--store", str(folder / "runs"), "--port", str(port)])


def record_for_a_cluster(folder, url, width):
    limits.RECEIPT_SECONDS = 3.0  # in step with the servers' short leases
    record(folder, url, 0, width, pause=0.2)


def record(folder, url, attempt, width, pause=0.004):
    """Records until it is told to finish, and logs the time at which each call returned."""
    os.environ["JAX_MONITOR_SPOOL"] = str(folder / "spool")
    resume = (folder / "id").read_text() if attempt else None
    with mc.run(server=url, resume=resume) as run, open(folder / f"log{attempt}", "wb", 0) as log:
        if not attempt:
            (folder / "id").write_text(run.id)
            run.flush()
        for step in itertools.count():
            mc.snapshot("x", {"owner": attempt, "noise": noise(step, width)}, step)
            mc.progress(step, 1_000_000)
            log.write(struct.pack("d", time.time()))
            if (folder / "finish").exists():
                return
            time.sleep(pause)
