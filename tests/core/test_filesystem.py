"""macOS's F_FULLFSYNC, and Windows's refusal to touch a file that is in use, imitated."""

import errno
import fcntl
import itertools
import os
from pathlib import Path

import pytest

from monitor_client.recording.spool import Spool, SpoolHeader
from monitor_core import filesystem
from monitor_core.store.files import OnDisk
from monitor_core.store.local import Disk
from monitor_core.store.root import Store

from harness import wire

FULL = 51


@pytest.fixture
def syncs(monkeypatch):
    """Each sync's kind and inode. F_FULLFSYNC fails with ``syncs.failure``, if that is set."""

    class Syncs(list):
        failure = None

    def control(descriptor, command):
        assert command == FULL
        if seen.failure:
            raise OSError(seen.failure, os.strerror(seen.failure))
        seen.append(("full", os.fstat(descriptor).st_ino))

    seen = Syncs()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda each: seen.append(("plain", os.fstat(each).st_ino)))
    return seen


@pytest.mark.parametrize(("failure", "kind"), [(None, "full"), (errno.ENOTSUP, "plain")])
def test_the_store_and_the_spool_sync_as_fully_as_they_can(tmp_path, syncs, failure, kind):
    syncs.failure = failure
    disk, spool = (
        Disk(tmp_path),
        Spool(tmp_path / "spool", SpoolHeader(server="", hello=wire.hello())),
    )

    disk.write(tmp_path / "run" / "file", b"rows")
    disk.barrier()
    spool.append(1, [memoryview(wire.encode(1))])
    spool.sync(lambda: None)
    spool.close()

    paths = [path for path in (tmp_path, *tmp_path.rglob("*")) if path.name != "lock"]
    assert set(syncs) == {(kind, path.stat().st_ino) for path in paths}


def test_a_failing_drive_is_not_taken_for_one_without_a_full_sync(tmp_path, syncs):
    syncs.failure = errno.EIO
    disk = Disk(tmp_path)
    disk.write(tmp_path / "file", b"rows")

    with pytest.raises(OSError, match="Input/output"):
        disk.barrier()

    assert (syncs, list(tmp_path.iterdir())) == ([], [])


def in_use_at_first(function):
    calls = itertools.count(1)

    def call(*arguments):
        if next(calls) % 3:
            raise PermissionError(13, "The file is being used by another process")
        return function(*arguments)

    return call


def test_writing_reading_and_deleting_wait_for_a_file_that_is_in_use(tmp_path, monkeypatch):
    store = Store(tmp_path)
    monkeypatch.setattr(filesystem, "_PATIENCE_SECONDS", 60)
    for owner, name in ((os, "replace"), (Path, "rename"), (Path, "read_bytes")):
        monkeypatch.setattr(owner, name, in_use_at_first(getattr(owner, name)))

    (files := store.files("run")).write("file", b"rows")
    files.barrier()
    read = store.files("run").read("file"), OnDisk(tmp_path / "run").fetch("file")
    store.delete("run")
    store.close()

    assert (read, (tmp_path / "run").exists()) == ((b"rows", b"rows"), False)


@pytest.mark.parametrize("patience", [0.0, 0.001])
def test_a_lasting_refusal_is_raised(monkeypatch, patience):
    monkeypatch.setattr(filesystem, "_PATIENCE_SECONDS", patience)

    with pytest.raises(PermissionError):
        filesystem.when_free(in_use_at_first(lambda: None))
