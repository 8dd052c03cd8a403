"""The processes that the fault test kills."""

import itertools
import logging
import os
import random
import signal
import struct
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import jax
import numpy as np

import monitor_client as mc
from monitor_client import notices
from monitor_client.recording.spool import Spool
from monitor_core.protocol import frame, limits
from monitor_core.protocol.layout import STEP
from monitor_server.cli import main

from harness.processes import fill

WIDEST = 30_000
_NOISE = np.random.default_rng(0).random(WIDEST, np.float32)
_RAISES = 10


class Habits(NamedTuple):
    width: int
    pause: float
    cap: int | None = None
    blocked: bool = False
    """Whether it logs to a stderr that nobody reads."""
    compiled: bool = False


def noise(step, width):
    return _NOISE[:width] + np.float32(step)


def check_steps(steps, times, refused, writer):
    """Each call that returned owes a row, or a count if the spool's files were at their cap.

    One that was cut short may have made a row. A killed client does not owe its last second.
    """
    assert steps == sorted(set(steps))
    refused = refused.difference(steps)  # the others reached the server from memory
    made = refused.union(steps)
    assert made <= set(range(len(times) + 1))
    returned = np.flatnonzero(~np.isnan(times))
    # Nothing may be missing before a row that was stored, however late that is.
    settled = max([*steps, *np.flatnonzero(times < np.nanmax(times) - 1)], default=-1)
    assert made >= {step for step in returned if writer["ending"] or step <= settled}
    dropped = writer["produced"] - writer["rows"]
    if writer["ending"]:
        assert dropped == len(refused)
    else:
        assert sum(step <= settled for step in refused) <= dropped <= len(refused)


def serve(folder, port):
    main(["serve", "--store", str(folder / "runs"), "--port", str(port)])


def record_for_a_cluster(folder, url, width):
    limits.RECEIPT_SECONDS = 3.0  # in step with the servers' short leases
    record(folder, url, 0, Habits(width, pause=0.2))


def record(folder, url, attempt, habits):
    """Records until it is told to finish. Its log has the time at which each call returned, or
    NaN for one that a signal handler cut short."""
    os.environ["JAX_MONITOR_SPOOL"] = str(folder / "spool")
    if habits.cap:
        _cap_spool(habits.cap, folder / f"refused{attempt}")
    resume = (folder / "id").read_text() if attempt else None

    def call(step, values):
        mc.snapshot("x", {"owner": attempt, "noise": values}, step)
        mc.progress(step, 1_000_000)
        return step

    call = jax.jit(call) if habits.compiled else call
    with (
        _blocked_stderr() if habits.blocked else nullcontext(),
        mc.run(server=url, resume=resume, config={"owner": attempt}) as run,
        open(folder / f"log{attempt}", "wb", 0) as log,
    ):
        if not attempt:
            (folder / "id").write_text(run.id)
            run.flush()
        handler = _Handler(run, folder / f"order{attempt}")
        for step in itertools.count():
            returned = handler.may_interrupt(call, step, noise(step, habits.width))
            log.write(struct.pack("d", time.time() if returned else np.nan))
            if (folder / "finish").exists():
                return
            time.sleep(0 if handler.order else habits.pause)


class _PreemptedError(Exception):
    pass


class _Handler:
    """Once a file orders it, a timer's signal lands inside a call, and this obeys the order."""

    def __init__(self, run, orders):
        self.order = None
        self._run, self._orders = run, orders
        self._armed = self._raised = False
        self._raises, self._seconds = 0, 0.001
        signal.signal(signal.SIGALRM, self._handle)
        sys.unraisablehook = self._excuse
        logging.getLogger("jax").setLevel(logging.CRITICAL)  # it logs an exception in a callback

    def may_interrupt(self, call, *arguments):
        """Whether the call returned."""
        with suppress(FileNotFoundError):
            self.order = self._orders.read_text()
        self._raised, started = False, time.perf_counter()
        try:
            if self.order:
                self._armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, self._seconds))
            jax.block_until_ready(call(*arguments))
            self._armed = False
        except (_PreemptedError, jax.errors.JaxRuntimeError):
            if self.order != "raise" or not self._raised:
                raise
            self._raises += 1
            if self._raises % _RAISES == 0:
                self._orders.unlink()
                self.order = None
            return False
        assert not self._raised, "the handler's exception was swallowed"
        self._seconds = time.perf_counter() - started
        return True

    def _handle(self, number, frame):
        armed, self._armed = self._armed, False
        if armed and self.order == "close":
            self._run.close()
            os._exit(0)
        if armed:
            self._raised = True
            raise _PreemptedError if self.order == "raise" else SystemExit(0)

    def _excuse(self, unraisable):
        """Python itself swallows an exception in a finalizer, or in a callback of its collector."""
        self._raised = False


def _cap_spool(cap, path):
    """Also logs the steps for which the spool had no room, once its files have shown that.

    They wait in a memory that is just as small, and are lost if no server takes them in time.
    """
    os.environ["JAX_MONITOR_SPOOL_LIMIT"] = str(cap)
    limits.SPOOL_MEMORY_BYTES = cap
    append = Spool.append

    def watched(spool, number, parts, advance):
        held = sum(map(len, parts))
        for each in spool.folder.glob("*.frames"):
            with suppress(FileNotFoundError):
                held += each.stat().st_size
        if (medium := append(spool, number, parts, advance)) != "disk" and held > cap:
            with path.open("ab") as log:
                for block in frame.decode(b"".join(parts)).blocks:
                    log.write(block.columns[STEP].astype(float).tobytes())
        return medium

    Spool.append = watched


@contextmanager
def _blocked_stderr():
    notices._PATIENCE_SECONDS = 0.02
    before, (_, pipe) = os.dup(2), os.pipe()
    fill(pipe)
    os.dup2(pipe, 2)
    logging.basicConfig()
    try:
        yield
    finally:
        os.dup2(before, 2)  # for a traceback
