"""Append, fail, crash and recover, against a plain list of what was acknowledged."""

import itertools
import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from monitor_core.lease import Lease
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import ATTEMPT, FIRST_LEAF
from monitor_core.protocol.records import Ending, FrameMetadata, Series
from monitor_core.store import series as series_module
from monitor_core.store.local import Disk, LocalFiles
from monitor_core.store.record import SeriesGroup
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import strategies, wire
from harness.runs import rows
from harness.stored import assert_same_bits


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp()) / "run"
        self.hello = wire.hello("run")
        self.frames = []
        self.received = self.acked = 0
        # Small enough that a few rows cross chunks, and that some series count as wide.
        self.patch = mock.patch.multiple(
            series_module, _CHUNK_ROWS=4, _NARROW_COLUMNS=5, _SPLIT_ROW_BYTES=64
        )
        self.patch.start()
        self.open(StoredRun.create(LocalFiles(self.folder), first_record(self.hello)))

    def teardown(self):
        self.patch.stop()
        shutil.rmtree(self.folder.parent)

    def open(self, stored):
        self.ledger = Ledger(stored)
        self.ledger.add_writer(self.hello)

    @initialize(kinds=st.lists(strategies.series, min_size=1, max_size=3))
    def choose_series(self, kinds):
        self.kinds = st.sampled_from(kinds)

    @rule(data=st.data(), flush=st.booleans(), repeat=st.booleans())
    def send(self, data, flush, repeat):
        blocks = data.draw(st.lists(strategies.blocks(self.kinds), min_size=1, max_size=2))
        self.frames.append(Frame(len(self.frames) + 1, tuple(blocks), FrameMetadata(flush=flush)))
        self.ledger.set_lost(False)
        for frame in self.frames[0 if repeat else self.received :]:
            self.ledger.accept(self.hello.writer, frame, 0)
        self.received = len(self.frames)

    @precondition(lambda self: self.ledger.dirty)
    @rule(writes=st.none() | st.integers(0, 20))
    def commit(self, writes):
        """With ``writes``, the disk fails after that many."""
        pending, count, write = self.ledger.pending(), itertools.count(), Disk.write

        def failing(*arguments):
            if writes is not None and next(count) >= writes:
                raise OSError("full")
            write(*arguments)

        try:
            with mock.patch.object(Disk, "write", failing):
                self.ledger.stored.commit(pending.attributes, pending.rows, pending.trim)
        except OSError:
            self.ledger.retry(pending)
        else:
            self.ledger.settle(pending)
            self.acked = self.received

    @rule()
    def restart(self):
        self.open(StoredRun.open(LocalFiles(self.folder)))
        self.received = self.acked

    @rule()
    def lose_the_writer(self):
        self.ledger.set_lost(True)
        self.commit(None)
        with xarray.open_datatree(self.folder, engine="zarr", consolidated=False) as tree:
            found = {name: node.sizes["row"] for name, node in tree.children.items()}
        assert found == {name: s.rows for name, s in self.ledger.record.commit.series.items()}

    @invariant()
    def it_holds_each_received_row_once(self):
        assert self.ledger.acked(self.hello.writer) == self.acked
        expected = {}
        for frame in self.frames[: self.received]:
            for block in frame.blocks:
                expected.setdefault(block.series, []).append(block.columns)
        assert len(self.ledger.stored.series) == len(expected)
        for folder, stored in self.ledger.stored.series.items():
            rows = self.ledger.rows(folder)
            columns = [column for column in range(len(stored.columns)) if column != ATTEMPT]
            for column, parts in zip(
                columns, zip(*expected[stored.series], strict=True), strict=True
            ):
                assert_same_bits(rows.between(column, 0, rows.count), np.concatenate(parts))


TestStore = pytest.mark.timeout(600)(StoreMachine.TestCase)
TestStore.settings = settings(max_examples=25, stateful_step_count=15)


class Writer:
    def __init__(self, store):
        store.folder.take("run")
        self.folder, self.hello = store.folder.folder / "run", wire.hello("run")
        self.ledger = Ledger(StoredRun.create(store.files("run"), first_record(self.hello)))
        self.ledger.add_writer(self.hello)
        self.numbers = itertools.count(1)

    def send(self, *blocks, ends=False):
        metadata = FrameMetadata(ending=Ending(status="finished") if ends else None)
        self.ledger.accept(self.hello.writer, Frame(next(self.numbers), blocks, metadata), 0)

    def commit(self):
        pending = self.ledger.pending()
        self.ledger.stored.commit(pending.attributes, pending.rows, pending.trim)
        self.ledger.settle(pending)

    def fail_to_commit(self):
        with mock.patch("os.replace", side_effect=PermissionError), pytest.raises(PermissionError):
            self.commit()


@pytest.fixture
def writer(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield Writer(store)


def test_arrays_are_cut_to_their_rows_although_the_first_try_to_end_failed(writer, monkeypatch):
    monkeypatch.setattr(series_module, "_NARROW_COLUMNS", 0)
    writer.send(wire.block([0, 1, 2]))
    writer.commit()
    writer.send(ends=True)

    writer.fail_to_commit()
    writer.commit()

    assert zarr.open_array(writer.folder / "x" / "step")[:].tolist() == [0, 1, 2]


def test_a_series_is_widened_although_the_first_try_failed(writer):
    def numbers(step, value):
        return replace(rows([step], np.array([value])), numbers=frozenset([0]))

    writer.send(numbers(0, 1))
    writer.commit()
    writer.send(numbers(1, 0.5))

    writer.fail_to_commit()
    writer.commit()

    (series,) = StoredRun.open(LocalFiles(writer.folder)).series.values()
    assert series.read(FIRST_LEAF, slice(0, 2)).tolist() == [1, 0.5]


def test_a_leftover_that_cannot_be_removed_costs_no_rows(writer):
    writer.send(wire.block([0]))
    writer.commit()
    (writer.folder / "y").mkdir()
    left = SeriesGroup(Series(name="y", leaves=()), ())
    (writer.folder / "y" / "zarr.json").write_bytes(left.encode())
    writer.send(wire.block([1, 2]), ends=True)

    with mock.patch.object(Lease, "discard", side_effect=PermissionError):
        writer.commit()

    assert zarr.open_array(writer.folder / "x" / "step")[:].tolist() == [0, 1, 2]
