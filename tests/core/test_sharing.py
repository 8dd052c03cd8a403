"""Windows's refusal to touch a file that is in use, imitated."""

import itertools
import os
from pathlib import Path

import pytest

from monitor_core import sharing
from monitor_core.store.places import OnDisk
from monitor_core.store.root import Store


def in_use_at_first(function):
    calls = itertools.count(1)

    def call(*arguments):
        if next(calls) % 3:
            raise PermissionError(13, "The file is being used by another process")
        return function(*arguments)

    return call


def test_writing_reading_and_deleting_wait_for_a_file_that_is_in_use(tmp_path, monkeypatch):
    store = Store(tmp_path)
    monkeypatch.setattr(sharing, "_PATIENCE_SECONDS", 60)
    for owner, name in ((os, "replace"), (Path, "rename"), (Path, "read_bytes")):
        monkeypatch.setattr(owner, name, in_use_at_first(getattr(owner, name)))

    store.files("run").write("file", b"rows")
    read = store.files("run").read("file"), OnDisk(tmp_path / "run").fetch("file")
    store.delete("run")
    store.close()

    assert (read, (tmp_path / "run").exists()) == ((b"rows", b"rows"), False)


@pytest.mark.parametrize("patience", [0.0, 0.001])
def test_a_lasting_refusal_is_raised(monkeypatch, patience):
    monkeypatch.setattr(sharing, "_PATIENCE_SECONDS", patience)

    with pytest.raises(PermissionError):
        sharing.when_free(in_use_at_first(lambda: None))
