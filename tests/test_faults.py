"""Real processes through random kills, restarts, pauses and cut connections.

FAULT_ROUNDS sets the number of rounds. Each is seeded by its number.
"""

import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest

from monitor_client import settings
from monitor_client.recording.spool import segments
from monitor_client.recording.transport import sync

from harness import casualties
from harness.processes import free_port, until
from harness.proxy import Proxy
from harness.stored import Stored

FAULTS = ["kill server"] * 3 + ["cut"] * 2 + ["kill client"] * 2 + ["pause server", "sync", "term"]


@pytest.fixture(scope="module")
def forks():
    """Forked from a process that has done the imports, a start takes a tenth as long."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["monitor_client.tracing.calls", "monitor_server.cli.launch"])
    return context


class Round:
    def __init__(self, forks, folder, proxy, port, luck):
        self.forks, self.folder, self.proxy, self.port, self.luck = forks, folder, proxy, port, luck
        self.attempts = []  # for each, whether it was killed
        self.server = self.client = None
        self.start_server()
        self.start_client()

    def start(self, target, *arguments):
        process = self.forks.Process(target=target, args=arguments)
        process.start()
        return process

    def start_server(self):
        self.server = self.start(casualties.serve, self.folder, self.port)

    def start_client(self):
        attempt, width = len(self.attempts), self.luck.choice([1, 300, 30_000])
        self.attempts.append(False)
        self.client = self.start(casualties.record, self.folder, self.proxy.url, attempt, width)
        until(lambda: len(self.log(attempt)) or not self.client.is_alive())

    def log(self, attempt):
        path = self.folder / f"log{attempt}"
        return np.fromfile(path) if path.exists() else []

    def sync(self):
        server = settings.server(f"127.0.0.1:{self.port}")
        return [sync.send(each, server).kind for each in sync.spools(self.folder / "spool")]

    def suffer(self, fault):
        if fault == "cut":
            self.proxy.cut()
        elif fault == "sync":
            assert "damaged" not in self.sync()
        elif fault == "pause server":
            os.kill(self.server.pid, signal.SIGSTOP)
            time.sleep(self.luck.uniform(0, 0.3))
            os.kill(self.server.pid, signal.SIGCONT)
        elif fault == "kill server":
            self.server.kill()
            self.server.join()
            self.start_server()
        else:
            self.attempts[-1] = fault == "kill client"
            (self.client.kill if self.attempts[-1] else self.client.terminate)()
            self.client.join()
            if self.attempts[-1] and self.luck.random() < 0.5:
                self.tear_spool()
            self.start_client()

    def tear_spool(self):
        """As if the kill had landed in the middle of a write."""
        for folder in sync.spools(self.folder / "spool")[-1:]:
            for path in sorted(folder.glob("*.frames"))[-1:]:
                data = path.read_bytes()
                if sum(each.end - each.start for each in segments.scan(path)[0]) == len(data):
                    path.write_bytes(data + data[: self.luck.randrange(100)])

    def finish(self):
        (self.folder / "finish").touch()
        self.client.join()
        assert self.client.exitcode == 0
        until(lambda: not self.sync())


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_ROUNDS", "8"))))
def test_every_row_is_stored_exactly_once(forks, tmp_path, seed):
    luck, port = random.Random(seed), free_port()
    with Proxy(port) as proxy:
        round_ = Round(forks, tmp_path, proxy, port, luck)
        try:
            for fault in luck.choices(FAULTS, k=luck.randint(1, 4)):
                time.sleep(luck.uniform(0, 0.7))  # the moment of the fault, not a wait for anything
                round_.suffer(fault)
            round_.finish()
        finally:
            round_.server.kill()
            round_.client.kill()

    stored = Stored(tmp_path / "runs" / (tmp_path / "id").read_text())
    assert (stored.attrs["status"], stored.attrs["dropped"]) == ("finished", 0)
    found = {}
    for series in stored.siblings("x"):
        for attempt in np.unique(series.attempt):
            mine = series.attempt == attempt
            (owner,) = np.unique(series.leaves["owner"][mine])
            assert owner not in found
            found[owner] = attempt, series.step[mine], series.leaves["noise"][mine]
    assert [found[owner][0] for owner in sorted(found)] == sorted({a for a, *_ in found.values()})
    for owner, killed in enumerate(round_.attempts):
        _, steps, noise = found.get(owner, (None, [], []))
        times = round_.log(owner)
        assert list(steps) == list(range(len(steps)))
        assert all(np.array_equal(r, casualties.noise(s, len(r))) for s, r in enumerate(noise))
        owed = np.sum(times < times[-1] - 1) if killed else len(times)
        assert owed <= len(steps) <= len(times) + 1
