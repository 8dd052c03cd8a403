"""When the spool is slow, stuck, full or gone, the loop goes on and the rows add up."""

import shutil
import threading
from contextlib import suppress
from unittest import mock

import jax
import numpy as np
import pytest

import monitor_client as mc
from monitor_client.recording import spool as spool_module
from monitor_client.recording import spool_files, sync, writer
from monitor_core import settings
from monitor_core.protocol import limits

from harness.processes import cli, until
from harness.stored import Stored

IMPATIENT = mock.Mock(STALL_SECONDS=0.2, PIECE_BYTES=limits.PIECE_BYTES)
"""The limits of the spool's files, with a short wait for the disk."""
FILL = """
    with mc.run():
        for i in range(200):
            mc.snapshot("x", np.full(2**17, i, "f4"), i)  # 100 MiB in all
        print("looped")
        input()
"""
FULL_DISK = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
"""


def size_of(path):
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def assert_rows_add_up(server, run_id, produced):
    stored = Stored(server.store / run_id)
    rows = stored["x"] if stored.names else None
    kept = len(rows.step) if rows else 0
    assert kept + server.run(run_id)["dropped"] == produced
    if rows:
        assert (np.diff(rows.step) > 0).all()
        assert (rows.value[:, -1] == rows.step).all()
    return kept


@pytest.mark.parametrize("killed", [False, True])
def test_at_the_cap_rows_are_dropped_counted_and_warned_of(script, server, spool, killed):
    client = script(FILL, url="127.0.0.1:1", spool_limit="10 MiB")
    client.expect("looped")
    if killed:
        files = lambda: [*spool.glob("*/note"), *spool.glob("*/*.frames")]
        until(lambda: any(b'"produced":200' in path.read_bytes() for path in files()))
        client.kill()
    else:
        client.proceed()
        client.finish()

    assert sum(path.stat().st_size for path in spool.glob("*/*.frames")) <= 10 * 2**20
    assert cli("sync", spool=spool, url=server.url).returncode == 0
    assert 10 <= assert_rows_add_up(server, client.run_id, 200) < 20
    assert client.stderr.count("JAX_MONITOR_SPOOL_LIMIT") == 1


def test_a_client_that_runs_short_of_room_has_the_server_commit(new_server, spool, monkeypatch):
    unhurried = "from monitor_server.runs import committer; committer._COMMIT_SECONDS = 600"
    server = new_server(prelude=unhurried).start()
    monkeypatch.setenv("JAX_MONITOR_SPOOL_LIMIT", "4M")
    spooled = lambda: sum(map(size_of, spool.glob("*/*.frames")))

    with mc.run(server=server.url) as run:
        for i in range(24):
            mc.snapshot("x", np.full(2**17, i, "f4"), i)
            until(lambda i=i: server.run(run.id).get("rows") == i + 1 and spooled() < 3 * 2**20)

    assert assert_rows_add_up(server, run.id, 24) == 24


def test_with_a_full_disk_and_no_server_the_count_and_the_ending_survive(script, server, spool):
    client = script(FULL_DISK + FILL, url="127.0.0.1:1")
    client.proceed()
    client.finish()

    assert "dropped" in client.stderr
    assert cli("sync", spool=spool, url=server.url).returncode == 0
    assert assert_rows_add_up(server, client.run_id, 200) == 0
    assert server.run(client.run_id)["status"] == "finished"


def test_a_spool_that_cannot_be_written_costs_nothing_while_the_server_answers(
    record, spool, caplog
):
    spool.write_text("a file, where the folder should be")

    stored = record(lambda: [mc.snapshot("x", i, i) for i in range(500)])

    assert stored["x"].value.tolist() == list(range(500))
    assert caplog.text.count("cannot be written") == 1


def test_a_spool_deleted_under_a_live_run_is_counted_and_the_run_goes_on(new_server, spool, caplog):
    server = new_server()
    with mc.run(server=server.url) as run:
        mc.snapshot("x", np.full(2, 0), 0)
        run.flush()
        shutil.rmtree(spool)
        mc.snapshot("x", np.full(2, 1), 1)
        server.start()

    assert assert_rows_add_up(server, run.id, 2) == 1
    assert "deleted or damaged" in caplog.text


@pytest.fixture
def disk(monkeypatch):
    """The spool's disk, which answers only while this event is set."""
    answering, write = threading.Event(), spool_module._write_at
    monkeypatch.setattr(spool_module, "_write_at", lambda *a: answering.wait() and write(*a))
    yield answering
    answering.set()


@pytest.mark.parametrize("bound", ["bytes", "age"])
def test_a_slow_disk_slows_the_loop_and_says_so_once(record, monkeypatch, caplog, disk, bound):
    monkeypatch.setattr(limits, *{"bytes": ("QUEUE_BYTES", 1), "age": ("QUEUE_SECONDS", 0)}[bound])
    threading.Timer(2, disk.set).start()

    def loop():
        return [(mc.snapshot("x", i, i), disk.is_set())[1] for i in range(5)]

    stored = record(loop)

    assert stored.result[1:] == [True] * 4  # the second row had to wait for the disk
    assert stored["x"].value.tolist() == list(range(5))
    assert caplog.text.count("is slowed") == 1


def record_hundred():
    for i in range(100):
        mc.snapshot("x", np.full(2**10, i), i)


@pytest.mark.parametrize("part", ["_write_at", "_sync"])
def test_rows_pass_a_disk_that_hangs_on_their_way_to_the_server(server, monkeypatch, caplog, part):
    answering = threading.Event()
    monkeypatch.setattr(spool_module, part, lambda *_: answering.wait())
    monkeypatch.setattr(limits, "QUEUE_BYTES", 100_000)
    monkeypatch.setattr(limits, "SPOOL_MEMORY_BYTES", 300_000)
    monkeypatch.setattr(spool_files, "limits", IMPATIENT)

    with mc.run() as run:
        record_hundred()
    answering.set()

    assert assert_rows_add_up(server, run.id, 100) == 100
    assert server.run(run.id)["status"] == "finished"
    assert caplog.text.count("does not answer") == 1


def test_rows_reach_a_disk_that_answers_again(server, spool, monkeypatch, caplog, disk):
    monkeypatch.setattr(spool_files, "limits", IMPATIENT)

    with mc.run(server="127.0.0.1:1") as run:
        record_hundred()
        run.flush()
        assert "does not answer" in caplog.text
        monkeypatch.setattr(spool_files, "limits", limits)
        disk.set()
        until(lambda: not run._recorder._spool.volatile)

    assert sync.send(*sync.spools(spool), settings.server(server.url)).kind == "sent"
    assert assert_rows_add_up(server, run.id, 100) == 100


def test_with_a_disk_that_hangs_and_no_server_the_loop_goes_on(new_server, monkeypatch, disk):
    monkeypatch.setattr(spool_files, "limits", IMPATIENT)
    monkeypatch.setattr(limits, "QUEUE_BYTES", 100_000)
    monkeypatch.setattr(limits, "SPOOL_MEMORY_BYTES", 300_000)
    server = new_server()

    with mc.run(server=server.url) as run:
        record_hundred()
        run.flush()
        server.start()

    assert 24 <= assert_rows_add_up(server, run.id, 100) < 37


@pytest.mark.parametrize("cap", ["1K", "200K"])
def test_at_the_cap_the_loop_waits_for_a_server_that_is_up(record, server, monkeypatch, cap):
    monkeypatch.setenv("JAX_MONITOR_SPOOL_LIMIT", cap)
    monkeypatch.setattr(limits, "QUEUE_BYTES", 100_000)
    monkeypatch.setattr(limits, "SPOOL_MEMORY_BYTES", 1)

    assert assert_rows_add_up(server, record(record_hundred).id, 100) == 100


@pytest.fixture
def starved(monkeypatch):
    """The writer, which gets no turn until this event is set."""
    turn, split = threading.Event(), writer.split_into_frames
    monkeypatch.setattr(writer, "split_into_frames", lambda blocks: turn.wait() and split(blocks))
    monkeypatch.setattr(limits, "QUEUE_SECONDS", 0)
    yield turn
    turn.set()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_starved_writer_costs_no_row_that_fits_in_memory(
    record, server, monkeypatch, starved, compiled
):
    step = lambda i, _: mc.snapshot("x", jax.numpy.full(2, i), i)[0]

    def loop():
        with monkeypatch.context() as patch:
            patch.setattr(limits, "STALL_SECONDS", 0.2)
            if compiled:
                jax.lax.fori_loop(0, 100, step, 0).block_until_ready()
            else:
                record_hundred()
        starved.set()

    assert assert_rows_add_up(server, record(loop).id, 100) == 100


def test_a_writer_that_is_stuck_for_good_does_not_hang_the_loop(
    record, server, monkeypatch, caplog, starved
):
    def loop():
        with monkeypatch.context() as patch:
            patch.setattr(limits, "QUEUE_BYTES", 100_000)
            patch.setattr(limits, "STALL_SECONDS", 0.1)
            patch.setattr(limits, "WRITER_SECONDS", 1)
            record_hundred()
        starved.set()

    assert 1 <= assert_rows_add_up(server, record(loop).id, 100) < 13
    assert caplog.text.count("is stuck") == 1


def test_series_beyond_the_limit_are_counted_and_explained(record, monkeypatch, caplog):
    monkeypatch.setattr(limits, "SERIES", 3)

    stored = record(lambda: [mc.snapshot(f"loss {i}", 0.5, i) for i in range(5)])

    assert (len(stored.names), stored.attrs["dropped"]) == (3, 2)
    assert caplog.text.count("Keep the name fixed") == 1


def test_sparse_chains_beyond_the_limit_are_counted_and_explained(record, monkeypatch, caplog):
    monkeypatch.setattr(limits, "CHAIN_GAPS", 3)

    def loop():
        mc.snapshot("dense", np.zeros(1000), 0, chain=np.arange(1000))
        for step in range(2):
            mc.snapshot("x", np.zeros(6), step, chain=np.arange(0, 60, 10))

    stored = record(loop)

    assert (len(stored["dense"].step), stored["x"].chain.tolist()) == (1000, [0, 10, 20, 30] * 2)
    assert (stored.attrs["dropped"], caplog.text.count("3 gaps, the limit")) == (4, 1)


def test_bars_beyond_the_limits_are_left_out_and_explained(record, monkeypatch, caplog):
    monkeypatch.setattr(limits, "BAR_NAMES", 2)
    monkeypatch.setattr(limits, "BARS", 5)

    stored = record(lambda: [mc.progress(0, 9, name=name, chain=[0, 1, 2]) for name in "abcda"])

    assert {name: len(chains) for name, chains in stored.attrs["bars"].items()} == {"a": 3, "b": 2}
    assert (caplog.text.count("2 names, the limit"), caplog.text.count("5 bars, the limit")) == (
        1,
        1,
    )


def test_a_fault_while_writing_a_frame_costs_that_frame_alone(server, monkeypatch, caplog):
    with mc.run() as run:
        run.flush()
        with monkeypatch.context() as patch:
            patch.setattr(spool_module, "_write_at", mock.Mock(side_effect=MemoryError))
            mc.snapshot("x", np.full(2, 0), 0)
            run.flush()
        mc.snapshot("x", np.full(2, 1), 1)

    assert assert_rows_add_up(server, run.id, 2) == 1
    assert "MemoryError" in caplog.text


def test_a_bar_at_the_last_step_there_is_costs_no_row(record, server, caplog):
    def loop():
        mc.progress(2**63 - 1)
        mc.snapshot("x", 1.0, 0)

    stored = record(loop)

    assert (stored["x"].value.tolist(), caplog.text) == ([1.0], "")
    assert server.run(stored.id)["progress"]["progress"]["done"] == 2**63 - 1


@pytest.mark.parametrize("part", ["_groups", "split_into_frames", "FrameMetadata"])
def test_a_fault_of_the_writer_costs_only_its_batch_and_blames_no_disk(server, caplog, part):
    sound, faults = getattr(writer, part), [ZeroDivisionError()]

    def once_faulty(*arguments, **fields):
        if faults:
            raise faults.pop()
        return sound(*arguments, **fields)

    with mc.run() as run:
        run.flush()
        with mock.patch.object(writer, part, once_faulty):
            for step in range(2):
                mc.snapshot("x", np.full(2, step), step)
                run.flush()

    assert assert_rows_add_up(server, run.id, 2) == 1
    assert ("ZeroDivisionError" in caplog.text, "disk" in caplog.text) == (True, False)
