"""Most users share a machine, so the folders that we make for their rows are theirs alone."""

import os
import shutil
import stat
from contextlib import closing

import pytest

import monitor_client as mc
from monitor_core.store.root import Store
from monitor_server.diagnostics.cache import Cache


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_store_is_private_and_one_that_exists_keeps_its_mode(tmp_path):
    (shared := tmp_path / "shared").mkdir(0o775)

    for folder in (tmp_path / "new" / "runs", shared):
        Store(folder).close()

    assert (mode(tmp_path / "new" / "runs"), mode(shared)) == (0o700, 0o775)


def test_a_cache_does_not_make_a_removed_store_again_for_all_to_read(tmp_path):
    with closing(Store(tmp_path / "runs")) as store:
        cache = Cache(store.cache("run"), 0)
        cache.write("key", b"rows")
        assert cache.read("key") == b"rows"
        shutil.rmtree(tmp_path / "runs")

        cache.write("key", b"rows")

        assert not (tmp_path / "runs").exists()


def test_a_spool_is_private(nowhere, spool, capsys):
    with mc.run(server=nowhere):
        mc.snapshot("x", 1.0, 0)

    assert "is saved" in capsys.readouterr().err
    assert [mode(folder) for folder in (spool, *spool.iterdir())] == [0o700, 0o700]
