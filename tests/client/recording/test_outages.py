"""A server that is absent, stalled or unable to write, and sync afterwards."""

import resource
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import monitor_client as mc
from monitor_core.protocol import limits

from harness.processes import cli, environment, until
from harness.stored import Stored

NOWHERE = "127.0.0.1:1"
TEN_ROWS = "for i in range(10): mc.snapshot('x', i, i)"


def record_steps(steps):
    for step in steps:
        mc.snapshot("x", step, step)


def test_without_a_server_there_is_one_warning_and_sync_sends_the_run(script, server, spool):
    client = script(TEN_ROWS, url=NOWHERE).finish()

    (warning,) = (line for line in client.stderr.splitlines() if "warning" in line)
    assert all(part in warning for part in (str(spool), "jax-monitor serve", "jax-monitor sync"))
    failed = cli("sync", spool=spool)
    assert (failed.returncode, f"no server answers at http://{NOWHERE}" in failed.stderr) == (
        1,
        True,
    )
    assert [cli("sync", spool=spool, url=server.url).returncode for _ in range(2)] == [0, 0]
    stored = Stored(server.store / client.run_id)
    assert (stored.attrs["status"], stored["x"].value.tolist()) == ("finished", list(range(10)))
    assert list(spool.iterdir()) == []


def test_copies_of_a_spool_sent_at_once_store_each_row_once(server, spool, tmp_path):
    with mc.run(server=NOWHERE) as run:
        record_steps(range(1000))
    copies = [shutil.copytree(spool, tmp_path / "usb" / name) for name in "ab"]

    commands = [
        [sys.executable, "-m", "monitor_server", "sync", f] for f in (*copies, spool, spool)
    ]
    syncs = [subprocess.Popen(command, env=environment(url=server.url)) for command in commands]

    assert [sync.wait(100) for sync in syncs] == [0] * 4
    assert Stored(server.store / run.id)["x"].value.tolist() == list(range(1000))


def test_sync_leaves_a_live_run_alone_and_takes_a_killed_one(script, server, spool):
    client = script(
        f"run = mc.run()\n{TEN_ROWS}\nrun.flush(); print('ready'); input()", url=NOWHERE
    )
    client.expect("ready")

    beside = cli("sync", spool=spool, url=server.url)
    assert (beside.returncode, "in use" in beside.stderr) == (0, True)
    assert not (server.store / client.run_id).exists()

    client.kill()
    assert cli("sync", "--server", server.url, spool=spool).returncode == 0
    server.await_run(client.run_id, status="lost")
    assert Stored(server.store / client.run_id)["x"].value.tolist() == list(range(10))


def test_one_unreadable_spool_does_not_hold_up_the_others(server, spool):
    with mc.run(server=NOWHERE) as run:
        record_steps([0])
    (spool / "junk").mkdir()
    (spool / "junk" / "writer.json").write_text("{")

    result = cli("sync", spool=spool, url=server.url)

    assert (result.returncode, "junk: failed" in result.stderr) == (1, True)
    assert server.run(run.id)["rows"] == 1


def test_rows_flow_when_the_server_comes_and_comes_back(new_server, caplog):
    server = new_server()
    with mc.run(server=server.url) as run:
        record_steps(range(100))
        until(lambda: "no server answers" in caplog.text)
        server.start().await_run(run.id, rows=100)
        record_steps(range(100, 200))
        server.kill()
        record_steps(range(200, 300))
        server.start()

    assert Stored(server.store / run.id)["x"].value.tolist() == list(range(300))


def test_a_server_with_another_store_gets_the_rest_and_counts_what_it_lacks(new_server):
    server = new_server().start()
    with mc.run("moved", server=server.url) as run:
        record_steps(range(3))
        run.flush()
        server.kill()
        server.store = server.store.with_name("other")
        record_steps(range(3, 5))
        server.start()

    stored = Stored(server.store / run.id)
    assert stored.attrs["name"] == "moved"
    assert stored["x"].step.tolist() == list(range(stored.attrs["dropped"], 5))


def test_close_gives_up_on_a_stalled_server(new_server, spool, monkeypatch, caplog):
    server = new_server().start()
    with mc.run(server=server.url) as run:
        run.flush()
        monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
        server.process.signal(signal.SIGSTOP)
        mc.snapshot("x", np.ones(2**22), 0)  # more than the sockets' buffers hold

    assert "stalled" in caplog.text
    server.process.signal(signal.SIGCONT)
    assert cli("sync", spool=spool).returncode == 0
    assert server.run(run.id)["rows"] == 1


def test_exit_gives_up_on_a_port_that_never_answers(script, spool):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        client = script(TEN_ROWS, url=f"127.0.0.1:{mute.getsockname()[1]}").finish()

    assert "jax-monitor sync" in client.stderr
    assert list(spool.glob("*/*.frames"))


def test_close_outwaits_a_slow_server_and_shows_progress(new_server, monkeypatch, capfd, caplog):
    slow = "import os, time; sync = os.fsync; os.fsync = lambda f: time.sleep(0.2) or sync(f)"
    server = new_server(prelude=slow).start()
    monkeypatch.setattr(limits, "STALL_SECONDS", 3.0)

    with mc.run(server=server.url) as run:
        record_steps([0])

    assert (server.run(run.id)["status"], caplog.text) == ("finished", "")
    assert "uploading" in capfd.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_a_server_that_cannot_write_withholds_its_acknowledgement(new_server, spool, caplog):
    server = new_server().start()
    noise = np.random.default_rng(0).random(100_000)

    def limit_files(size):
        resource.prlimit(server.process.popen.pid, resource.RLIMIT_FSIZE, (size, -1))

    with mc.run(server=server.url) as run:
        limit_files(50_000)
        mc.snapshot("x", noise, 0)
        until(lambda: "cannot write: File too large" in caplog.text)
        assert "File too large" in server.run(run.id)["trouble"]
        assert sum(path.stat().st_size for path in spool.glob("*/*.frames")) > noise.nbytes
        limit_files(-1)

    assert server.run(run.id)["trouble"] is None
    assert Stored(server.store / run.id)["x"].value.tolist() == [noise.tolist()]


IMPATIENT = """
    from monitor_core.protocol import limits
    limits.SILENT_SECONDS, limits.DISCONNECTED_SECONDS = 3, 1
"""


def test_a_silent_run_is_lost_until_it_is_back_but_an_idle_one_is_not(script, new_server):
    server = new_server(prelude=IMPATIENT).start()
    code = "run = mc.run(); mc.snapshot('x', [0] * 40, 0); input()"
    idle, client = (script(code, url=server.url) for _ in range(2))
    for each in (idle, client):
        server.await_run(each.run_id, rows=1)

    client.signal(signal.SIGSTOP)
    server.await_run(client.run_id, status="lost")
    assert server.run(idle.run_id)["status"] == "running"
    assert Stored(server.store / client.run_id)["x"].step.tolist() == [0]  # trimmed
    client.signal(signal.SIGCONT)
    server.await_run(client.run_id, status="running")
    client.kill()
    server.await_run(client.run_id, status="lost")

    server.kill()
    idle.kill()
    server.start()
    until(lambda: Stored(server.store / idle.run_id).attrs["status"] == "lost")
    assert Stored(server.store / idle.run_id)["x"].step.tolist() == [0]


def test_close_gives_up_on_a_frame_that_fails_again_and_again(new_server, monkeypatch, caplog):
    never_whole = """
        import time
        from monitor_server.ingest.connection import FrameAssembler
        add = FrameAssembler.add
        def failing(self, piece):
            time.sleep(0.07)
            if (frame := add(self, piece)) and frame.blocks:
                raise OSError(28, "No space left on device")
            return frame
        FrameAssembler.add = failing
    """
    server = new_server(prelude=never_whole).start()
    monkeypatch.setattr(limits, "STALL_SECONDS", 3.0)

    with mc.run(server=server.url) as run:
        run.flush()
        mc.snapshot("x", np.ones(2**21 + 1), 0)

    assert caplog.text.count("No space left") == 1
