import errno
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from monitor_client.recording import spool as spool_module
from monitor_client.recording.spool import Spool, SpoolHeader, lease_of
from monitor_core import lease

from harness import wire

HEADER = SpoolHeader(server="http://127.0.0.1:1", hello=wire.hello())
LIMIT = 12_000


def frame(number, size=0):
    return wire.encode(number, wire.block([number], np.full((1, size), number % 251, np.uint8)))


def frames(spool, after=0):
    found, entry = {}, None
    while entry := spool.following(after, entry):
        after = entry.header.number
        found[after] = b"".join(entry.pieces())
    return found


class SpoolMachine(RuleBasedStateMachine):
    """The spool against a dict: it gives back what it accepted and was not told to free."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.spool = Spool(self.root / "0", HEADER, LIMIT)
        self.held, self.on_disk = {}, set()
        self.note = self.saved_note = None
        self.number = self.acked = self.crashes = 0

    def teardown(self):
        self.spool.close()
        shutil.rmtree(self.root)

    @precondition(lambda self: not self.crashes)
    @rule(size=st.integers(0, 4000), disk_full=st.booleans())
    def append(self, size, disk_full):
        self.number += 1
        data, write = frame(self.number, size), spool_module._write_at

        def fill_up(path, offset, parts, advance):
            write(path, offset, parts, mock.Mock(side_effect=OSError(errno.ENOSPC, "Full")))

        with mock.patch.object(spool_module, "_write_at", fill_up if disk_full else write):
            place = self.spool.append(self.number, [memoryview(data)])
        self.held[self.number], self.note = data, None
        if place == "disk":
            assert not disk_full
            self.on_disk.add(self.number)
        else:
            assert place == "memory"
            assert disk_full or "cap" in self.spool.trouble

    @precondition(lambda self: not self.crashes)
    @rule()
    def save(self):
        self.spool.save(lambda: None, now=True)
        waiting = self.held.keys() - self.on_disk
        for number in waiting:
            if number > self.acked and isinstance(
                self.spool.following(number - 1).segment.home, Path
            ):
                self.on_disk.add(number)
                self.saved_note = self.note or self.saved_note

    @precondition(lambda self: not self.crashes and self.on_disk)
    @rule()
    def leave_note(self):
        self.number += 1
        self.note = self.saved_note = {self.number: wire.encode(self.number, produced=self.number)}
        self.spool.leave_note(self.number, [memoryview(self.note[self.number])])

    @rule(frames=st.integers(0, 4))
    def acknowledge(self, frames):
        self.acked = min(self.acked + frames, self.number)
        self.spool.release(self.acked)

    @precondition(lambda self: self.on_disk)
    @rule(torn=st.integers(0, 200), in_new_file=st.booleans())
    def crash_while_writing(self, torn, in_new_file):
        self.crashes += 1
        self.spool._disk.run(lambda: None)  # files are deleted in the background
        copy = shutil.copytree(self.spool.folder, self.root / str(self.crashes))
        shutil.rmtree(lease_of(copy))  # a dead holder's counts for nothing
        files = sorted(copy.glob("*.frames"))
        if self.crashes == 1:
            new = copy / f"{self.number + 1:012d}.frames"
            with (new if in_new_file or not files else files[-1]).open("ab") as file:
                file.write(frame(self.number + 1)[:torn])
        self.spool.close()
        self.spool = Spool.adopt(copy)
        assert not self.spool.damaged
        self.held = {n: data for n, data in self.held.items() if n in self.on_disk}
        newest = self.saved_note and max(self.saved_note) > max(self.on_disk)
        self.note = self.saved_note if newest else None

    @invariant()
    def it_holds_exactly_the_unacknowledged_frames(self):
        expected = {**self.held, **(self.note or {})}
        assert frames(self.spool, self.acked) == {
            n: d for n, d in expected.items() if n > self.acked
        }

    @invariant()
    def it_keeps_to_its_cap(self):
        self.spool._disk.run(lambda: None)
        used = sum(path.stat().st_size for path in self.spool.folder.glob("*.frames"))
        assert used <= LIMIT + 200 * bool(self.crashes)


TestSpool = SpoolMachine.TestCase
TestSpool.settings = settings(max_examples=100, stateful_step_count=30)


@pytest.fixture
def filled(tmp_path):
    spool = Spool(tmp_path / "writer", HEADER)
    for number in (1, 2, 3):
        spool.append(number, [memoryview(frame(number, 100))])
    yield spool
    spool.close()


def test_a_live_spool_cannot_be_adopted(filled):
    with pytest.raises(lease.HeldError):
        Spool.adopt(filled.folder)


def test_a_spool_is_deleted_only_once_all_of_it_is_acknowledged(filled):
    filled.release(2)
    assert not filled.close()
    adopted = Spool.adopt(filled.folder)
    adopted.release(3)

    assert adopted.close()
    assert not filled.folder.exists()


def test_damage_costs_one_frame_and_its_file_is_kept(filled):
    filled.close()
    (path,) = filled.folder.glob("*.frames")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)

    adopted = Spool.adopt(filled.folder)

    assert list(frames(adopted)) == [1, 3]
    adopted.release(3)
    adopted.close()
    assert [kept.read_bytes() for kept in filled.folder.iterdir()] == [data]


@pytest.mark.parametrize("moment", ["before a write", "during a write"])
def test_a_live_spool_that_is_taken_for_dead_and_deleted_loses_nothing(filled, monkeypatch, moment):
    write = spool_module._write_at

    def send_and_delete():
        monkeypatch.setattr(spool_module, "_write_at", write)
        lease.look(lease_of(filled.folder)).evict()
        adopted = Spool.adopt(filled.folder)
        adopted.release(3)
        return adopted

    def write_between_scan_and_deletion(*arguments):
        adopted = send_and_delete()
        write(*arguments)
        assert adopted.close()

    if moment == "before a write":
        assert send_and_delete().close()
    else:
        monkeypatch.setattr(spool_module, "_write_at", write_between_scan_and_deletion)
    assert filled.append(4, [memoryview(frame(4))]) == "disk"
    filled.close()

    adopted = Spool.adopt(filled.folder)
    assert frames(adopted) == {4: frame(4)}
    adopted.close()


def test_a_sync_that_has_lost_a_spool_to_its_owner_deletes_nothing(filled):
    lease.look(lease_of(filled.folder)).evict()
    adopted = Spool.adopt(filled.folder)
    filled.append(4, [memoryview(frame(4))])

    adopted.release(3)
    adopted.close()

    assert list(frames(filled)) == [1, 2, 3, 4]


def test_a_spool_on_a_full_disk_can_be_sent(filled, monkeypatch):
    mkdir = Path.mkdir

    def mkdir_if_room(path):
        if list(filled.folder.glob("*.frames")):
            raise OSError(errno.ENOSPC, "Full")
        mkdir(path)

    filled.close()
    monkeypatch.setattr(Path, "mkdir", mkdir_if_room)
    adopted = Spool.adopt(filled.folder)
    adopted.release(3)

    assert adopted.close()
    assert not filled.folder.exists()
