"""Several servers on one folder, as the store sees them."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from monitor_core import lease
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import FrameMetadata
from monitor_core.store.files import SupersededError
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire
from harness.stored import Stored


def commit(ledger, hello, number, steps):
    ledger.add_writer(hello)
    metadata = FrameMetadata(time=0, produced=0)
    ledger.accept(hello.writer, Frame(number, (wire.block(steps),), metadata), 0)
    pending = ledger.pending()
    ledger.stored.commit(pending.attributes, pending.rows, trim=True)
    ledger.settle(pending)


def test_a_writer_that_is_paused_before_any_of_its_renames_does_no_harm(tmp_path, monkeypatch):
    replace, hello = os.replace, wire.hello("run")
    for late in range(100):
        folder, count = tmp_path / str(late), iter(range(100))
        with closing(Store(folder)) as first, closing(Store(folder, "job")) as second:
            first.folder.take("run")
            old = Ledger(StoredRun.create(first.files("run"), first_record(hello)))
            commit(old, hello, 1, [0])

            def pause(*paths, late=late, count=count, second=second):
                if next(count) == late:
                    monkeypatch.setattr(os, "replace", replace)
                    assert second.folder.take("run", for_job=True) == second.folder.address
                    commit(Ledger(StoredRun.open(second.files("run"))), hello, 9, [1, 2, 3])
                replace(*paths)

            monkeypatch.setattr(os, "replace", pause)
            try:
                commit(old, hello, 2, [7])
                break
            except SupersededError:
                assert Stored(folder / "run")["x"].step.tolist() == [0, 1, 2, 3]
                with pytest.raises(SupersededError):
                    commit(old, hello, 3, [8])
            finally:
                monkeypatch.setattr(os, "replace", replace)
    assert late > 5
    assert Stored(folder / "run")["x"].step.tolist() == [0, 7]


def test_a_server_that_has_lost_a_run_cannot_delete_it(tmp_path):
    with closing(Store(tmp_path)) as viewer, closing(Store(tmp_path, "job")) as job:
        viewer.folder.take("run")
        StoredRun.create(viewer.files("run"), first_record(wire.hello("run")))
        job.folder.take("run", for_job=True)

        with pytest.raises(SupersededError):
            viewer.delete("run")

        assert viewer.folder.take("run") == job.folder.address
        assert viewer.has("run")


def test_no_revision_of_a_note_is_lost(tmp_path):
    def count(_):
        with closing(Store(tmp_path)) as store:
            for _ in range(10):
                store.revise_note(None, "count", lambda old: (old or b"") + b"x")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(6)))

    assert (tmp_path / ".notes" / "count").read_bytes() == b"x" * 60


def test_a_full_store_can_be_looked_at(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (tmp_path / "run").mkdir()
    monkeypatch.setattr(Path, "mkdir", refuse)

    with closing(Store(tmp_path, "main")) as store:
        assert store.run_ids() == {"run"}


def test_a_server_keeps_nothing_of_the_leases_that_it_has_seen_come_and_go(tmp_path):
    with closing(Store(tmp_path)) as viewer, closing(Store(tmp_path, "job")) as job:
        job.folder.take("run")
        assert list(viewer.folder.others_leases()) == ["run"]
        job.folder.release("run")

        assert viewer.folder.others_leases() == {}
        assert not any(place.is_relative_to(viewer.location) for place in lease._seen)
