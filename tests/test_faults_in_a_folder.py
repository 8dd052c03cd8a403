"""Jobs that share only a folder with their viewer, through kills, pauses, requeues and syncs.

Each process is a node with its own network, clock, kind of lock and cached view of the files. The
spool is in the shared folder too. Rounds are chosen as in ``test_faults.py``, by FAULT_ROUNDS.
FAULT_MOUNTS names mounts of one real network file system, separated by colons, to use in turn.
"""

import os
import random
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from monitor_client.recording import sync
from monitor_core.store.files import OnDisk
from monitor_core.store.reader import RunReader

from harness import casualties, jobs
from harness.jobs import LEASE_SECONDS, RUN, owner_of
from harness.nodes import LOCKS, Node
from harness.processes import free_port, until
from harness.stored import Stored

ENDINGS = {"kill node": None, "kill script": None, "term": "stopped"}
"""The faults that end a job, and how its attempt then ends. It is requeued on other nodes."""
KINDS = [
    *ENDINGS,
    *("kill server", "pause server", "pause job", "sync", "sync a paused job"),
    *("twin", "twin of a paused job", "kill viewer", "pause viewer"),
]
SEEDS = range(*map(int, os.environ.get("FAULT_ROUNDS", str(len(KINDS))).split(":")))
MOUNTS = [Path(each) for each in os.environ.get("FAULT_MOUNTS", "").split(":") if each]


class Round:
    def __init__(self, forks, folder, shared, luck):
        self.forks, self.folder, self.shared, self.luck = forks, folder, shared, luck
        self.port, self.locks = free_port(), luck.choice(LOCKS)
        self.processes = luck.choice([[None], [None], [0, 1]])
        self.started, self.jobs, self.tags = [], [], []
        self.endings = {}  # of each job that got to record
        self.job = None  # the one that has the run
        self.viewer = self.start(jobs.view, self.port)
        self.requeue()

    def start(self, target, *arguments):
        skew = self.luck.choice([0, 0.5, 90, 5 * 3600]) * self.luck.choice([-1, 1])
        node = Node(f"node{len(self.started)}", skew, self.locks)
        shared = self.luck.choice(self.shared)
        process = self.forks.Process(target=target, args=(self.folder, shared, node, *arguments))
        process.start()
        self.started.append(process)
        return process

    def start_job(self):
        """Whether it got to record."""
        job, width = len(self.jobs), self.luck.choice([1, 300, 5000])
        self.jobs.append([self.start(jobs.record, job, each, width) for each in self.processes])
        for index, process in zip(self.processes, self.jobs[job], strict=True):
            until(lambda i=index, p=process: len(self.log(owner_of(job, i))) or not p.is_alive())
        if began := all(process.is_alive() for process in self.jobs[job]):
            self.job, self.endings[job] = job, "finished"
        return began

    def requeue(self):
        assert self.start_job()

    def log(self, owner):
        path = self.folder / f"log{owner}"
        return np.fromfile(path) if path.exists() else np.empty(0)

    def pids(self, job):
        """Of its scripts, and of their servers."""
        servers = (self.folder / f"pid{owner_of(job, each)}" for each in self.processes)
        return [each.pid for each in self.jobs[job]], [int(each.read_text()) for each in servers]

    def await_stored(self):
        def has_all():
            with suppress(OSError):
                writers = RunReader(OnDisk(self.shared[0] / "runs" / RUN)).record.commit.newest
                jobs_ = [(each.origin.config or {}).get("job") for each in writers.values()]
                return self.job in jobs_ and len(jobs_) == len(self.processes)

        until(has_all, pause=0.1)

    def sync(self):
        (process := self.start(jobs.sync)).join(120)
        assert process.exitcode == 0

    def tag(self):
        """What the viewer has confirmed must last."""
        url, tag = f"http://127.0.0.1:{self.port}/api/runs/{RUN}", f"tag{len(self.started)}"
        with suppress(httpx.TransportError):
            answer = httpx.patch(url, json={"add_tags": [tag]}, trust_env=False, verify=False)
            assert answer.status_code in (200, 404, 503), answer.text
            self.tags += [tag] * answer.is_success

    def suffer(self, fault):
        job, (scripts, servers) = self.job, self.pids(self.job)
        pause = lambda: time.sleep(self.luck.uniform(0, 2.5 * LEASE_SECONDS))
        if fault in ENDINGS:
            number = signal.SIGTERM if fault == "term" else signal.SIGKILL
            send(scripts + servers * (fault != "kill script"), number)
            self.endings[job] = ENDINGS[fault]
            self.join(job, -number)
            self.requeue()
        elif fault == "kill server":
            send([self.luck.choice(servers)], signal.SIGKILL)
        elif fault == "kill viewer":
            self.viewer.kill()
            self.viewer.join()
            self.viewer = self.start(jobs.view, self.port)
        elif fault == "sync":
            self.sync()
        elif fault == "twin":
            self.await_stored()
            self.twin()
        else:
            if fault == "twin of a paused job":
                self.await_stored()
            paused, meanwhile = {
                "pause viewer": ([self.viewer.pid], pause),
                "pause server": ([self.luck.choice(servers)], pause),
                "pause job": (scripts + servers, pause),
                "sync a paused job": (scripts + servers, self.sync),
                "twin of a paused job": (scripts + servers, self.twin),
            }[fault]
            send(paused, signal.SIGSTOP)
            try:
                meanwhile()
            finally:
                send(paused, signal.SIGCONT)

    def twin(self):
        """A second job with the same id is refused, or shuts the first out."""
        if self.start_job():
            self.await_stored()
        else:
            self.join(len(self.jobs) - 1, jobs.REFUSED)

    def join(self, job, code):
        for process in self.jobs[job]:
            process.join(120)
            assert process.exitcode == code

    def finish(self):
        for job, ending in self.endings.items():
            (self.folder / f"finish{job}").touch()
            if ending == "finished":
                self.join(job, 0)
        while sync.spools(self.shared[0] / "spool"):
            self.sync()

    def clear(self):
        for process in self.started:
            process.kill()  # their servers follow


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):  # a server that was killed before
            os.kill(pid, number)


@pytest.fixture
def shared(tmp_path):
    """One folder, by each of its paths."""
    mounts = MOUNTS or [tmp_path]
    name = Path(tempfile.mkdtemp(dir=mounts[0])).name
    yield [mount / name for mount in mounts]
    for mount in MOUNTS[:1]:
        shutil.rmtree(mount / name, ignore_errors=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_is_stored_exactly_once(forks, tmp_path, shared, seed):
    luck = random.Random(seed)
    round_ = Round(forks, tmp_path, shared, luck)
    try:
        faults = [KINDS[seed % len(KINDS)], *luck.choices(KINDS, k=luck.randint(0, 2))]
        for fault in luck.sample(faults, len(faults)):
            time.sleep(luck.uniform(0, 1.2))  # the moment of the fault, not a wait for anything
            if luck.random() < 0.5:
                round_.tag()
            round_.suffer(fault)
        round_.finish()
    finally:
        round_.clear()

    # A job that never reached the store, and whose spool came after a later one, has its own run.
    runs = {path.name: Stored(path) for path in (shared[0] / "runs").glob(f"{RUN}*")}
    found, attempts, writers = {}, {}, {}
    for name, stored in runs.items():
        entries = stored.attrs["commit"]["writers"].values()
        assert stored.attrs["dropped"] == 0
        for series in stored.siblings("x"):
            for owner in np.unique(series.leaves["owner"]).tolist():
                mine = series.leaves["owner"] == owner
                (attempt,) = np.unique(series.attempt[mine]).tolist()
                assert owner not in found
                assert attempts.setdefault((name, attempt), owner // 10) == owner // 10
                found[owner] = series.step[mine].tolist(), series.leaves["noise"][mine]
                (writers[owner],) = (
                    each
                    for each in entries
                    if each["attempt"] == attempt
                    and (each["origin"]["process"] or {"index": 0})["index"] == owner % 10
                )
    assert attempts[max(key for key in attempts if key[0] == RUN)] == round_.job
    assert runs[RUN].attrs["status"] == "finished"
    assert set(round_.tags) <= set(runs[RUN].attrs["tags"])
    assert {owner // 10 for owner in found} <= round_.endings.keys()
    for job, ending in round_.endings.items():
        for owner in (owner_of(job, each) for each in round_.processes):
            steps, noise = found.get(owner, ([], []))
            for step, row in zip(steps, noise, strict=True):
                assert np.array_equal(row, casualties.noise(step, len(row)))
            writer = writers.get(owner, {"ending": None, "produced": 0, "rows": 0})
            assert writer["ending"] == ending
            casualties.check_steps(steps, round_.log(owner), set(), writer)
