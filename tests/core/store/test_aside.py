"""Large labels and configs stay out of a running run's commits, and are never lost."""

import json

import pytest

import monitor_client as mc
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.messages import Origin
from monitor_core.protocol.records import Description, FrameMetadata, RunUpdate
from monitor_core.store import aside
from monitor_core.store.files import OnDisk
from monitor_core.store.local import LocalFiles
from monitor_core.store.run import DamagedRunError, StoredRun, read_record
from monitor_server.cli import main
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire

CONFIG = {f"setting {n}": n for n in range(5000)}
LABELS = {"x": Description(dims={"": ("site",)}, coords={"site": tuple(range(50_000))})}


class Writer:
    def __init__(self, files):
        origin = Origin(started=0, config=CONFIG)
        self.hello, self.frames = wire.hello(files.id).model_copy(update={"origin": origin}), 0
        self.ledger = Ledger(StoredRun.create(files, first_record(self.hello)))
        self.commit(described=LABELS)

    def reopen(self, files):
        self.ledger = Ledger(StoredRun.open(files))

    def commit(self, **news):
        """One more row. It returns the bytes that were written."""
        ledger, self.frames = self.ledger, self.frames + 1
        ledger.add_writer(self.hello)
        frame = Frame(self.frames, (wire.block([self.frames]),), FrameMetadata(**news))
        ledger.accept(self.hello.writer, frame, 0)
        pending, before = ledger.pending(), ledger.stored.files.written
        ledger.stored.commit(pending.attributes, pending.rows, pending.trim)
        ledger.settle(pending)
        return ledger.stored.files.written - before


def test_a_commit_does_not_write_them_and_an_ended_run_has_them_in_place(tmp_path):
    files = lambda: LocalFiles(tmp_path / "run")
    writer = Writer(files())
    assert writer.commit(flush=True) < 10_000
    writer.reopen(files())
    writer.commit(revisions=(RunUpdate(config={"setting 1": True}),))
    assert writer.commit() < 10_000

    config, record = json.dumps(CONFIG | {"setting 1": True}), read_record(files())
    assert (json.dumps(record.config), record.described, record.format) == (config, LABELS, 1)
    assert json.loads(files().read("zarr.json"))["attributes"]["format"] == 2

    writer.commit(ending=wire.FINISHED)
    plain = json.loads(files().read("zarr.json"))["attributes"]
    assert (json.dumps(plain["config"]), plain["format"]) == (config, 1)
    assert len(plain["described"]["x"]["coords"]["site"]) == 50_000
    assert plain["commit"]["writers"][writer.hello.writer]["origin"]["config"] == CONFIG
    assert files().folders() == ["x"]


def test_readers_find_them_while_the_run_is_running(tmp_path, capsys):
    Writer(LocalFiles(tmp_path / "run"))

    assert mc.open_run(tmp_path / "run").attrs["config"] == CONFIG
    assert mc.list_runs(source=tmp_path).loc["run", "config.setting 7"] == 7
    assert main(["runs", "--store", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["config"] == CONFIG


def test_a_reader_whose_record_is_overtaken_reads_it_again(tmp_path):
    writer = Writer(LocalFiles(tmp_path / "run"))

    def fetch(key):
        if key != "zarr.json":
            writer.commit(ending=wire.FINISHED)
        return OnDisk(tmp_path / "run").fetch(key)

    attributes = aside.read_attributes(fetch)

    assert (attributes["status"], attributes["config"]) == ("finished", CONFIG)


def test_a_lost_part_is_named(tmp_path):
    Writer(files := LocalFiles(tmp_path / "run"))
    (lost := next((tmp_path / "run/.aside").iterdir())).unlink()

    with pytest.raises(DamagedRunError, match=f"{lost.name} is missing"):
        read_record(files)
    with pytest.raises(ValueError, match=f"{lost.name} is missing"):
        mc.open_run(tmp_path / "run")
