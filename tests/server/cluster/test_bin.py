"""A server that pauses before any one request of a Delete, a Restore or a purge, and wakes late."""

import asyncio
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import obstore
import pytest

import monitor_client as mc
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import FrameMetadata
from monitor_core.store import bucket_bin
from monitor_core.store.files import OutageError, SupersededError
from monitor_core.store.record import BinnedRun
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire

thorough = pytest.mark.thorough


@pytest.fixture
def stores(bucket):
    """Of the server that pauses, and of the other."""
    with closing(Store(bucket.url)) as first, closing(Store(bucket.url)) as second:
        yield first, second


def write(store, run_id, value, ending=wire.FINISHED):
    """Adds a row, as ``sync --restore`` would."""
    hello, files = wire.hello(run_id, resumed=True), store.files(run_id)
    if not files.exists():
        store.bring_back(run_id)
    if files.exists():
        (stored := StoredRun.open(files)).claim()
    else:
        stored = StoredRun.create(files, first_record(hello))
    (ledger := Ledger(stored)).add_writer(hello)
    block = wire.block([value], np.full(1, value))
    ledger.accept(hello.writer, Frame(1, (block,), FrameMetadata(ending=ending)), 0)
    pending = ledger.pending()
    stored.commit(pending.attributes, pending.rows, trim=True)


def slip(run_id, expires=1e12):
    return BinnedRun(id=run_id, name="", started=0, rows=1, deleted=0, expires=expires)


def put_in_bin_as_f0a3eda_did(bucket, run_id):
    objects = bucket.objects()
    objects.put(f".bin/{run_id}/slip", slip(run_id).model_dump_json().encode())
    objects.put(f".deleted/{run_id}", b"")
    objects.put(f".bin/{run_id}/run", objects.get(f"{run_id}/zarr.json").bytes())
    objects.delete(f"{run_id}/zarr.json")


STEPS = {
    "bin": lambda store, id_: store.put_in_bin(slip(id_), even_running=False),
    "bin expired": lambda store, id_: store.put_in_bin(slip(id_, 0), even_running=False),
    "restore": Store.restore,
    "purge": Store.purge,
    "expire": lambda store, id_: store.purge(id_, expired_by=1),
    "delete": lambda store, id_: store.delete(id_, even_running=False),
    "write": lambda store, id_: write(store, id_, 2),
    "go on": lambda store, id_: write(store, id_, 2, ending=None),
}


def take(step, store, run_id):
    """Whether it was done."""
    with suppress(SupersededError, FileNotFoundError, OutageError):
        STEPS[step](store, run_id)
        return True
    return False


class Pause:
    """Holds the ``count``th request from now, and lets all others through."""

    def __init__(self, patch, count):
        self.reached, self.over, self._left = threading.Event(), Future(), itertools.count(-count)
        for name in ("get_async", "put_async"):
            patch.setattr(obstore, name, self._held_async(getattr(obstore, name)))
        for name in ("delete", "list"):
            patch.setattr(obstore, name, self._held(getattr(obstore, name)))

    def _is_due(self):
        due = not self.reached.is_set() and next(self._left) == 0
        if due:
            self.reached.set()
        return due

    def _held(self, request):
        def call(*arguments, **options):
            if self._is_due():
                self.over.result()
            return request(*arguments, **options)

        return call

    def _held_async(self, request):
        async def call(*arguments, **options):
            if self._is_due():
                await asyncio.wrap_future(self.over)
            return await request(*arguments, **options)

        return call


def at_every_pause(stores, bucket, before, paused, meanwhile):
    """Yields where the run ends, its values, and which of the other server's steps were done."""
    sleeper, other = stores
    for count in itertools.count():
        write(other, run_id := f"run-{count}", 1)
        if before == "older":
            put_in_bin_as_f0a3eda_did(bucket, run_id)
        elif before:
            assert take(before, other, run_id)
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
            pause = Pause(patch, count)
            late = pool.submit(take, paused, sleeper, run_id)
            late.add_done_callback(lambda _, pause=pause: pause.reached.set())
            try:
                assert pause.reached.wait(60)
                if late.done():
                    assert late.result()
                    assert count > 1
                    return
                done = [step for step in meanwhile if take(step, other, run_id)]
            finally:
                pause.over.set_result(None)
            late.result()
        yield *whereabouts(other, bucket, run_id), done


def whereabouts(store, bucket, run_id):
    listed, binned = store.has(run_id), run_id in [run.id for run in store.binned()]
    assert not (listed and binned)
    if not (listed or binned):
        store.purge(run_id, expired_by=0)
        assert bucket.objects(run_id).list().collect() == []
        return "nowhere", None
    if binned:
        store.restore(run_id)
    node = mc.open_run(f"{bucket.url}/{run_id}", raw=True)["x"].load()
    return "list" if listed else "bin", node["value"].values.tolist()


@pytest.mark.parametrize(
    ("before", "paused", "meanwhile"),
    [
        (None, "bin", ["bin", "restore", "write"]),
        ("bin", "restore", ["restore", "write", "bin"]),
        pytest.param(None, "bin", ["bin"], marks=thorough),
        pytest.param("bin", "restore", ["restore"], marks=thorough),
        pytest.param("older", "restore", ["restore", "write", "bin"], marks=thorough),
        pytest.param(None, "bin", ["bin", "restore", "bin"], marks=thorough),
    ],
)
def test_a_run_is_whole_in_the_list_or_the_bin(stores, bucket, before, paused, meanwhile):
    for place, values, done in at_every_pause(stores, bucket, before, paused, meanwhile):
        assert place != "nowhere"
        assert values == [1] + [2] * ("write" in done)


@pytest.mark.parametrize("paused", ["bin", "delete"])
@thorough
def test_a_run_that_is_being_written_again_stays(stores, bucket, paused):
    for place, values, done in at_every_pause(stores, bucket, None, paused, ["go on"]):
        assert (place, values[-1]) == ("list", 2) if done else place == "nowhere"


@pytest.mark.parametrize(
    ("before", "paused"),
    [("bin", "purge"), pytest.param("older", "purge", marks=thorough)],
)
def test_a_run_is_restored_whole_or_not_at_all(stores, bucket, before, paused):
    ends = [*at_every_pause(stores, bucket, before, paused, ["restore"])]

    assert {repr(end) for end in ends} == {"('list', [1], ['restore'])", "('nowhere', None, [])"}


@pytest.mark.parametrize("before", ["bin", pytest.param("older", marks=thorough)])
def test_a_late_restore_does_not_bring_back_a_purged_run(stores, bucket, before):
    for place, _, _ in at_every_pause(stores, bucket, before, "restore", ["purge"]):
        assert place == "nowhere"


@thorough
def test_a_run_that_is_deleted_again_gets_its_days_in_the_bin_again(stores, bucket):
    for place, _, done in at_every_pause(
        stores, bucket, "bin expired", "expire", ["restore", "bin"]
    ):
        assert place == ("bin" if done else "nowhere")


def make_anew(stores, bucket):
    for place, values, done in at_every_pause(stores, bucket, "bin", "purge", ["purge", "write"]):
        assert (place, values) == (("list", [2]) if "write" in done else ("nowhere", None))


@thorough
def test_a_late_deletion_does_not_hit_a_new_run_with_the_same_id(stores, bucket):
    make_anew(stores, bucket)


@thorough
def test_that_test_notices_when_a_sweeping_server_is_not_waited_for(stores, bucket, monkeypatch):
    monkeypatch.setattr(bucket_bin, "_SWEEP_SECONDS", 0)

    with pytest.raises(FileNotFoundError, match="is damaged"):
        make_anew(stores, bucket)


def test_a_run_that_an_earlier_release_put_in_the_bin_is_listed_and_restored(stores, bucket):
    write(stores[0], "run", 1)
    put_in_bin_as_f0a3eda_did(bucket, "run")

    assert whereabouts(stores[1], bucket, "run") == ("bin", [1])


def test_any_server_finishes_a_deletion_that_another_died_in(stores, bucket, monkeypatch):
    def die(*_):
        raise obstore.exceptions.GenericError("killed")

    write(stores[0], "run", 1)
    with monkeypatch.context() as patch:
        patch.setattr(obstore, "delete", die)
        assert not take("delete", stores[0], "run")
    assert mc.list_runs(source=bucket.url).empty

    stores[1].purge_expired()

    assert [each["path"] for each in bucket.objects().list().collect()] == [".deleted/run"]
    assert not take("write", stores[1], "run")  # the dead server's request may yet land
