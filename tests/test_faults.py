"""Real processes through random kills, restarts, pauses, cut connections and signal handlers.

Some clients also have a small cap on their spool, or a stderr that nobody reads. Each round is
seeded by its number. FAULT_ROUNDS=100 runs the first hundred, and FAULT_ROUNDS=100:200 the next.
"""

import os
import random
import signal
import time

import numpy as np
import pytest

from monitor_client.recording import spool_files, sync
from monitor_core import settings

from harness import casualties
from harness.processes import free_port, until
from harness.proxy import Proxy
from harness.stored import Stored

ENDINGS = {"kill client": None, "term": "stopped", "exit": "stopped", "close": "finished"}
"""The faults that end an attempt, and what it then tells the server."""
SIGNALS = {"kill client": signal.SIGKILL, "term": signal.SIGTERM}
KINDS = ["kill server", "cut", "pause server", "sync", "raise", *ENDINGS]
FAULTS = [*KINDS, "kill server", "kill server", "cut", "kill client"]
SEEDS = range(*map(int, os.environ.get("FAULT_ROUNDS", str(len(KINDS))).split(":")))


class Round:
    def __init__(self, forks, folder, proxy, port, luck):
        self.forks, self.folder, self.proxy, self.port, self.luck = forks, folder, proxy, port, luck
        self.attempts = []  # for each, how it should end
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
        attempt, luck = len(self.attempts), self.luck
        width, pause = luck.choice([(1, 0.01), (300, 0.01), (casualties.WIDEST, 0.02)])
        cap = luck.choice([None, None, luck.randint(5, 40) * (4 * width + 100)])  # a frame or two
        habits = casualties.Habits(width, pause, cap, luck.random() < 0.3, luck.random() < 0.1)
        self.attempts.append("finished")
        self.client = self.start(casualties.record, self.folder, self.proxy.url, attempt, habits)
        until(lambda: len(self.log(attempt)) or not self.client.is_alive())

    def log(self, attempt, kind="log"):
        path = self.folder / f"{kind}{attempt}"
        return np.fromfile(path) if path.exists() else np.empty(0)

    def order(self, fault):
        """Has the client's signal handler act."""
        path = self.folder / f"order{len(self.attempts) - 1}"
        (draft := self.folder / "draft").write_text(fault)
        draft.rename(path)
        until(lambda: not (path.exists() and self.client.is_alive()))

    def join_client(self, code):
        self.client.join(60)
        assert self.client.exitcode == code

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
        elif fault in ("raise", "exit", "close"):
            self.order(fault)
        else:
            os.kill(self.client.pid, SIGNALS[fault])
        if fault in ENDINGS:
            self.attempts[-1] = ENDINGS[fault]
            self.join_client(-SIGNALS.get(fault, 0))
            if fault == "kill client" and self.luck.random() < 0.5:
                self.tear_spool()
            self.start_client()

    def tear_spool(self):
        """As if the kill had landed in the middle of a write."""
        for folder in sync.spools(self.folder / "spool")[-1:]:
            for path in sorted(folder.glob("*.frames"))[-1:]:
                data = path.read_bytes()
                if sum(each.end - each.start for each in spool_files.scan(path)[0]) == len(data):
                    path.write_bytes(data + data[: self.luck.randrange(100)])

    def finish(self):
        (self.folder / "finish").touch()
        self.join_client(0)
        until(lambda: not self.sync())


@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_is_stored_exactly_once(forks, tmp_path, seed):
    luck, port = random.Random(seed), free_port()
    with Proxy(port) as proxy:
        round_ = Round(forks, tmp_path, proxy, port, luck)
        try:
            faults = [KINDS[seed % len(KINDS)], *luck.choices(FAULTS, k=luck.randint(0, 3))]
            for fault in luck.sample(faults, len(faults)):
                # The moment of the fault, not a wait for anything. Few are late, to save time.
                time.sleep(luck.uniform(0, 2.0 if luck.random() < 0.05 else 0.3))
                round_.suffer(fault)
            round_.finish()
        finally:
            round_.server.kill()
            round_.client.kill()

    stored = Stored(tmp_path / "runs" / (tmp_path / "id").read_text())
    writers = {
        w["origin"]["config"]["owner"]: w for w in stored.attrs["commit"]["writers"].values()
    }
    assert stored.attrs["status"] == "finished"
    assert stored.attrs["dropped"] == sum(w["produced"] - w["rows"] for w in writers.values())
    found = {}
    for series in stored.siblings("x"):
        for attempt in np.unique(series.attempt):
            mine = series.attempt == attempt
            (owner,) = np.unique(series.leaves["owner"][mine])
            assert owner not in found
            found[owner] = attempt, series.step[mine], series.leaves["noise"][mine]
    assert [found[owner][0] for owner in sorted(found)] == sorted({a for a, *_ in found.values()})
    for owner, ending in enumerate(round_.attempts):
        _, steps, noise = found.get(owner, (None, [], []))
        assert all(
            np.array_equal(row, casualties.noise(step, len(row)))
            for step, row in zip(steps, noise, strict=True)
        )
        writer = writers.get(owner, {"ending": None, "produced": 0, "rows": 0})
        assert writer["ending"] == ending
        refused = set(round_.log(owner, "refused").astype(int).tolist())
        casualties.check_steps(list(steps), round_.log(owner), refused, writer)
