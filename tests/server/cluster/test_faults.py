"""The cluster of docker-compose.yml as plain processes, with 20 clients, through every fault.

CLUSTER_ROUNDS sets how often it suffers them all. After the first, the order is random.
"""

import json
import multiprocessing
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import valkey

from monitor_client.recording import sync
from monitor_core import settings

from harness import casualties
from harness.browser import chromium
from harness.processes import ROOT, until
from harness.services import Traefik, Valkey, paused, program

CLIENTS = 20
ROUNDS = int(os.environ.get("CLUSTER_ROUNDS", "1"))
FAULTS = ["kill_server", "pause_server", "restart_valkey", "pause_store"]
TOKEN, READ_TOKEN = "to-write", "to-read"
SHORT_LEASES = "from monitor_core.protocol import limits; limits.LEASE_SECONDS = 2.0"
# Once the file `pause` names an object, the server stops itself just before it changes that.
PAUSING = """
import obstore, os, pathlib, signal, threading
def pausing(request):
    def call(objects, paths, *arguments, **options):
        order = pathlib.Path("pause")
        if order.exists() and order.read_text() in ([paths] if isinstance(paths, str) else paths):
            order.unlink()
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        return request(objects, paths, *arguments, **options)
    return call
obstore.put_async, obstore.delete = pausing(obstore.put_async), pausing(obstore.delete)
"""


def compose():
    command = [program("docker-compose"), "--profile", "cluster", "config", "--format", "json"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=60)
    return json.loads(found.stdout)["services"]


def test_the_s3_image_is_told_not_to_preallocate_its_volumes():
    assert "-master.volumePreallocate=false" in compose()["s3"]["command"]


class Cluster:
    def __init__(self, stack, folder, bucket, new_server):
        self.bucket, self.folder = bucket, folder
        self.valkey = stack.enter_context(Valkey(folder / "valkey"))
        services = compose()
        assert set(services["proxy"]["depends_on"]) == {"server-a", "server-b"}
        self.servers = [
            new_server(
                *[*services[name]["command"][2:], "--host", "127.0.0.1"],
                *["--valkey", self.valkey.url, "--read-token", READ_TOKEN],
                store=bucket.url,
                token=TOKEN,
                prelude=SHORT_LEASES + PAUSING,
            ).start()
            for name in services["proxy"]["depends_on"]
        ]
        self.proxy = stack.enter_context(Traefik(folder / "proxy", self.servers))
        self.browser = stack.enter_context(chromium())
        self.logs = []
        self.clients = {}

    def start_clients(self, stack):
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["monitor_client.tracing.calls", "monitor_server.cli.launch"])
        for number in range(CLIENTS):
            (folder := self.folder / f"client{number}").mkdir()
            arguments = folder, f"{self.proxy.url}/?token={TOKEN}", 1 if number % 5 else 3_000
            self.clients[folder] = forks.Process(
                target=casualties.record_for_a_cluster, args=arguments
            )
            self.clients[folder].start()
            stack.callback(self.clients[folder].kill)
        until(lambda: all((folder / "log0").exists() for folder in self.clients), 120)
        until(lambda: all(self.sent(folder) for folder in self.clients), 120)
        self.runs = {(folder / "id").read_text(): folder for folder in self.clients}

    def sent(self, folder):
        return (folder / "log0").stat().st_size // 8

    def events(self, server):
        text = server.process.stderr
        return [json.loads(line) for line in text[: text.rfind("\n")].splitlines()]

    def leaders(self):
        """For each run, the server that claimed it last."""
        claims = [
            (event["epoch"], event["run"], number)
            for number, server in enumerate(self.servers)
            for event in self.events(server)
            if event.get("event") == "leading"
        ]
        return {run_id: self.servers[number] for _, run_id, number in sorted(claims)}

    def await_flow(self, server):
        """Until ``server`` lists, for every run, a row that has not been made yet."""
        now = {run_id: self.sent(folder) + 1 for run_id, folder in self.runs.items()}

        def flowing():
            rows = {run["id"]: run["rows"] for run in server.runs() if not run["trouble"]}
            return all(rows.get(run_id, 0) > sent for run_id, sent in now.items())

        until(flowing, 120, pause=0.25)

    def suffer(self, fault):
        """The victim is the server with most runs. A page on the other shows one of them."""
        leaders = self.leaders()
        other, victim = sorted(self.servers, key=list(leaders.values()).count)
        run_id = next(run_id for run_id, leader in leaders.items() if leader is victim)
        page = self.browser.new_page()
        page.goto(f"{other.url}/runs/{run_id}?token={READ_TOKEN}")

        def await_page():
            bar, now = page.locator("progress").first, self.sent(self.runs[run_id]) + 1
            until(lambda: int(bar.get_attribute("value", timeout=120_000)) > now, 120, pause=0.25)

        await_page()
        with getattr(self, fault)(victim, other):
            await_page()
        for server in self.servers:
            self.await_flow(server)
        await_page()
        page.close()

    @contextmanager
    def kill_server(self, victim, other):
        victim.kill()
        self.logs += self.events(victim)
        yield
        self.await_flow(other)
        victim.start()

    @contextmanager
    def drain_server(self, victim, other):
        victim.stop()
        self.logs += self.events(victim)
        yield
        victim.start()

    @contextmanager
    def pause_server(self, victim, other):
        before = len(self.events(victim))
        with paused(victim.process.popen):
            yield
            self.await_flow(other)
        until(lambda: "superseded" in [each.get("event") for each in self.events(victim)[before:]])

    @contextmanager
    def restart_valkey(self, victim, other):
        self.valkey.kill()
        until(lambda: other.http.get("/api/health").status_code == 503)
        assert other.http.get("/api/alive").status_code == 200
        self.valkey.start()
        yield

    @contextmanager
    def pause_store(self, victim, other):
        with paused(self.bucket.seaweed.popen):
            until(lambda: victim.http.get("/api/health").status_code == 503)
            yield

    @contextmanager
    def kill_store(self, victim, other):
        self.bucket.seaweed.kill()
        until(lambda: any(run["trouble"] for run in victim.runs()), pause=0.25)
        self.bucket.seaweed.start()
        yield

    @contextmanager
    def pause_in(self, method, path, key):
        """One server pauses in a request, just before it changes ``key``. Gives the other."""
        victim, other = self.servers
        with valkey.from_url(self.valkey.url) as bus:  # a run's leader would get the request
            until(lambda: not bus.keys("*lease*"))
        is_stopped = lambda: os.waitid(os.P_PID, victim.process.popen.pid, os.WSTOPPED | os.WNOHANG)
        with ThreadPoolExecutor(1) as pool:
            (order := Path(victim.process.popen.args[1]).with_name("pause")).write_text(key)
            late = pool.submit(victim.http.request, method, path)
            try:
                until(lambda: is_stopped() or late.done())
                assert not late.done(), late.result().text
                yield other
            finally:
                victim.process.signal(signal.SIGCONT)
            assert late.result().status_code != 500
            assert not order.exists()

    def places(self, run_id):
        """Where the servers show a run, once they agree."""

        def seen_by(server):
            lists = {"list": server.runs(), "bin": server.http.get("/api/bin").json()}
            return [name for name, runs in lists.items() if run_id in [run["id"] for run in runs]]

        until(lambda: seen_by(self.servers[0]) == seen_by(self.servers[1]))
        return seen_by(self.servers[1])

    def delete_and_restore(self, run_id):
        """Each is repeated on the other server, and the run ends in the list."""
        to_bin, back = f"/api/runs/{run_id}/bin", f"/api/bin/{run_id}/restore"
        for path, place in ((to_bin, "bin"), (back, "list")):
            with self.pause_in("POST", path, f"{run_id}/zarr.json") as other:
                other.http.post(path).raise_for_status()
            assert self.places(run_id) == [place]

    def purge(self, run_id):
        """Once that has begun, the run cannot be restored."""
        self.servers[0].http.post(f"/api/runs/{run_id}/bin").raise_for_status()
        with self.pause_in("DELETE", f"/api/bin/{run_id}", f"{run_id}/x/step/c.0") as other:
            assert other.http.post(f"/api/bin/{run_id}/restore").status_code == 404
        assert self.places(run_id) == self.bucket.objects(run_id).list().collect() == []

    def finish(self):
        for folder in self.clients:
            (folder / "finish").touch()
        server = settings.server(f"{self.proxy.url}/?token={TOKEN}")
        for folder, client in self.clients.items():
            client.join()
            assert client.exitcode == 0
            while spools := sync.spools(folder / "spool"):
                assert sync.send(spools[0], server).kind != "damaged"


@pytest.mark.timeout(600 * ROUNDS)
def test_every_row_is_stored_exactly_once_and_the_page_goes_on(tmp_path, bucket, new_server):
    faults, every = list(FAULTS), [*FAULTS, "drain_server", "kill_store"]
    for seed in range(1, ROUNDS):
        faults += random.Random(seed).sample(every, len(every))

    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path, bucket, new_server)
        cluster.start_clients(stack)
        assert len(set(cluster.leaders().values())) == 2
        for fault in faults:
            cluster.suffer(fault)
        cluster.finish()
        cluster.delete_and_restore(next(iter(cluster.runs)))
        cluster.purge(cluster.runs.popitem()[0])

    for run_id, folder in cluster.runs.items():
        stored = bucket.stored(run_id)
        rows = stored["x"]
        assert (stored.attrs["status"], stored.attrs["dropped"]) == ("finished", 0)
        assert rows.step.tolist() == list(range(cluster.sent(folder)))
        noise = rows.leaves["noise"]
        assert all(np.array_equal(r, casualties.noise(s, len(r))) for s, r in enumerate(noise))
    events = cluster.logs + [
        event for server in cluster.servers for event in cluster.events(server)
    ]
    assert [event for event in events if "traceback" in event] == []
    assert TOKEN not in json.dumps(events)
