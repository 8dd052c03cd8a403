"""A run that was deleted stays so, whoever still has rows for it."""

import errno
import re
import shlex
import shutil
import signal

import pytest

import monitor_client as mc
from monitor_core.store.local import Disk
from monitor_core.store.root import Store

from harness import wire
from harness.processes import cli
from harness.stored import Stored
from harness.wire import Wire

IMPATIENT = "from monitor_core.protocol import limits; limits.SILENT_SECONDS = 2"
SUSPENDED = """
with mc.run() as run:
    for i in range(5):
        mc.snapshot("x", i, i)
        if i == 1:
            run.flush(); print("ready"); input()
"""


def test_a_lost_run_stays_deleted_through_a_restart_until_it_is_restored(new_server, script, spool):
    server = new_server(prelude=IMPATIENT).start()
    client = script(SUSPENDED, url=server.url)
    client.expect("ready")
    client.signal(signal.SIGSTOP)
    server.await_run(client.run_id, status="lost")
    assert server.http.delete(f"/api/runs/{client.run_id}").status_code == 204
    server.kill()
    server.start()

    client.signal(signal.SIGCONT)
    client.expect("was deleted on the server")
    client.proceed()
    (folder,) = client.finish() and spool.iterdir()
    left = cli("sync", spool=spool)
    with pytest.raises(ValueError, match=r"cannot be resumed.*deleted.*--restore"):
        mc.run(resume=client.run_id, server=server.url)

    assert (left.returncode, server.runs(), server.process.stderr.count("refused")) == (0, [], 0)
    (advice,) = {re.search(r"jax-monitor (sync .*)", each.stderr)[1] for each in (client, left)}
    assert shlex.split(advice) == ["sync", "--restore", str(folder)]
    assert cli(*shlex.split(advice)).returncode == 0
    stored = Stored(server.store / client.run_id)
    steps = stored["x"].step.tolist()
    assert (stored.attrs["status"], steps[-3:]) == ("finished", [2, 3, 4])
    assert (len(steps) + stored.attrs["dropped"], list(spool.iterdir())) == (5, [])


def test_a_deleted_run_that_is_copied_back_can_be_resumed(server, tmp_path):
    run_id = wire.store_run(server, wire.block([0]))
    backup = shutil.copytree(server.store / run_id, tmp_path / "backup")
    server.http.delete(f"/api/runs/{run_id}").raise_for_status()
    shutil.copytree(backup, server.store / run_id)

    wire.store_run(server, wire.block([1]), run=run_id, resumed=True)

    assert Stored(server.store / run_id)["x"].step.tolist() == [0, 1]


def test_no_process_of_a_deleted_job_brings_it_back(server):
    ticket = wire.ticket()
    with Wire(server, wire.job_hello(0, ticket)) as first:
        first.commit(1, ending=wire.FINISHED)
    server.http.delete(f"/api/runs/{first.id}").raise_for_status()

    with Wire(server, wire.job_hello(1, ticket)) as late:
        assert late.welcome.deleted

    assert not {first.id, late.id} & {run["id"] for run in server.runs()}


def test_a_run_can_be_deleted_to_make_room_on_a_full_disk(tmp_path, monkeypatch):
    def write_if_room(disk, path, data):
        if (tmp_path / "run").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(disk, path, data)

    (tmp_path / "run").mkdir()
    write, store = Disk.write, Store(tmp_path)
    monkeypatch.setattr(Disk, "write", write_if_room)

    store.delete("run")
    store.close()

    assert store.was_deleted("run")
