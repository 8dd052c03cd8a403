"""macOS's F_FULLFSYNC, imitated."""

import errno
import fcntl
import os

import pytest

from monitor_client.recording.spool import Spool, SpoolHeader
from monitor_core.store.disk import Disk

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

    with pytest.raises(OSError, match="Input/output"):
        Disk(tmp_path).write(tmp_path / "file", b"rows")

    assert (syncs, list(tmp_path.iterdir())) == ([], [])
