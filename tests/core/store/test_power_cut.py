"""The order of syncs and renames, which kill -9 cannot show: the kernel outlives a process."""

import os
import random
import stat
import threading

import numpy as np
import pytest

from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import FrameMetadata
from monitor_core.store import series as series_module
from monitor_core.store.local import Disk, LocalFiles
from monitor_core.store.run import DamagedRunError, StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire
from harness.stored import Stored


class Platter:
    """What POSIX promises of a disk. A file holds what it held when it was last synced, and each
    name in a folder is, by chance, as it is now or as it was when that folder was last synced."""

    def __init__(self, root, luck):
        self.root, self.luck = root, luck
        self.contents, self.listings, self.pinned = {}, {}, {}

    def sync(self, descriptor):
        status = os.fstat(descriptor)
        path = f"/proc/self/fd/{descriptor}"
        self.pin(path)
        if stat.S_ISDIR(status.st_mode):
            self.listings[status.st_ino] = self.listing(path)
        else:
            with open(path, "rb") as file:
                self.contents[status.st_ino] = file.read()

    def pin(self, path):
        """Keeps an inode open, so that its number is not used again."""
        inode = os.stat(path).st_ino
        if inode not in self.pinned:
            self.pinned[inode] = os.open(path, os.O_RDONLY)
        return inode

    def listing(self, path):
        return {name: self.pin(os.path.join(path, name)) for name in os.listdir(path)}

    def after_a_cut(self, inode=None):
        inode = inode or self.pin(self.root)
        if not stat.S_ISDIR(os.fstat(self.pinned[inode]).st_mode):
            return self.contents.get(inode, b"")
        old, new = self.listings.get(inode, {}), self.listing(f"/proc/self/fd/{self.pinned[inode]}")
        kept = {name: self.luck.choice([old, new]).get(name) for name in sorted(old | new)}
        return {name: self.after_a_cut(child) for name, child in kept.items() if child}


def lay_out(image, path):
    if isinstance(image, bytes):
        path.write_bytes(image)
    else:
        path.mkdir()
        for name, child in image.items():
            lay_out(child, path / name)


def pairs(steps):
    return wire.block(steps, np.column_stack([steps + 1, steps + 2]))


def widening(steps):
    return wire.numbers(steps, steps + (1 if steps[0] < 6 else 1.0))


def cut_everywhere(tmp_path, monkeypatch, rows=pairs):
    """Commits three times, and checks disks that a cut at each sync on the way could leave."""
    root, hello, cuts, acked = tmp_path / "store", wire.hello("run"), [], 0
    root.mkdir()
    platter, guard = Platter(root, random.Random(0)), threading.Lock()

    def fsync(descriptor):
        with guard:
            cuts.append((acked, platter.after_a_cut()))
            platter.sync(descriptor)

    def replace(source, target, real=os.replace):
        with guard:  # not while the folders are being listed
            real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        patch.setattr(os, "fsync", fsync)
        patch.setattr(series_module, "_CHUNK_ROWS", 4)
        ledger = Ledger(StoredRun.create(LocalFiles(root / "run"), first_record(hello)))
        ledger.add_writer(hello)
        for number in (1, 2, 3):
            block = rows(np.arange(3 * number - 3, 3 * number))
            ledger.accept(hello.writer, Frame(number, (block,), FrameMetadata()), 0)
            pending = ledger.pending()
            ledger.stored.commit(pending.attributes, pending.rows, pending.trim)
            ledger.settle(pending)
            acked = number
            cuts += [(acked, platter.after_a_cut()) for _ in range(5)]
    for descriptor in platter.pinned.values():
        os.close(descriptor)

    for index, (acked, image) in enumerate(cuts):
        if not acked and "zarr.json" not in image.get("run", {}):
            continue
        lay_out(image, tmp_path / str(index))
        ledger = Ledger(StoredRun.open(LocalFiles(tmp_path / str(index) / "run")))
        frames = ledger.acked(hello.writer)
        assert frames >= acked
        if frames:
            values = ledger.rows("x").between(FIRST_LEAF, 0, 3 * frames)
            assert values.reshape(3 * frames, -1)[:, 0].tolist() == list(range(1, 3 * frames + 1))
        ledger.set_lost(True)
        ledger.stored.commit(ledger.pending().attributes, {}, False)
        series = Stored(tmp_path / str(index) / "run").siblings("x")
        assert [each.step.tolist() for each in series] == [list(range(3 * frames))][:frames]
    return len(cuts)


pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")


@pytest.mark.parametrize("rows", [pairs, pytest.param(widening, marks=pytest.mark.thorough)])
def test_an_acknowledged_row_survives_a_power_cut_at_any_moment(tmp_path, monkeypatch, rows):
    assert cut_everywhere(tmp_path, monkeypatch, rows) > 50


def test_the_model_notices_when_folders_are_not_synced(tmp_path, monkeypatch):
    monkeypatch.setattr(Disk, "barrier", lambda self: None)

    with pytest.raises((AssertionError, DamagedRunError)):
        cut_everywhere(tmp_path, monkeypatch)
