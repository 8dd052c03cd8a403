"""A server that wakes after another has taken its run over, with any one write still to land."""

import asyncio
import functools
import itertools
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np
import obstore
import pytest
import xarray

from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import FrameMetadata, RunUpdate
from monitor_core.store import fence
from monitor_core.store import series as series_module
from monitor_core.store.files import OutageError, StoreError, SupersededError
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.runs.ledger import Ledger, first_record

from harness import wire


@pytest.fixture
def store(bucket, monkeypatch):
    monkeypatch.setattr(series_module, "_CHUNK_ROWS", 4)
    with closing(Store(bucket.url)) as store:
        yield store


def commit(ledger, hello, number, *blocks, **news):
    ledger.add_writer(hello)
    ledger.accept(hello.writer, Frame(number, blocks, FrameMetadata(**news)), 0)
    pending = ledger.pending()
    ledger.stored.commit(pending.attributes, pending.rows, pending.trim)
    ledger.settle(pending)


def begin(store):
    """A run with two rows of zeros."""
    hello = wire.hello()
    ledger = Ledger(StoredRun.create(store.files(hello.run), first_record(hello)))
    commit(ledger, hello, 1, wire.block([0, 1], np.zeros(2)))
    return ledger, hello


def take_over(store, run_id):
    stored = StoredRun.open(store.files(run_id))
    stored.claim()
    return Ledger(stored)


def wake_late(store, bucket, monkeypatch, verb, key, rows):
    """Holds the old owner's requests from its first ``verb`` of ``key`` until the run has ended.

    The new owner's ``rows`` more are zeros too, so that they change no byte of a chunk's data.
    """
    old, hello = begin(store)
    asleep, overtaken, awake = threading.Event(), threading.Event(), Future()

    def held(name, request):
        async def call(objects, path, *arguments, **options):
            if not overtaken.is_set():
                if (name, path) == (verb, f"{hello.run}/{key}"):
                    asleep.set()
                if asleep.is_set():
                    await asyncio.wrap_future(awake)
            return await request(objects, path, *arguments, **options)

        return call

    stale = [wire.block([7, 8, 9], np.ones(3), chain=1), wire.block([5], name="y")]
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        for name in ("get", "put"):
            patch.setattr(obstore, f"{name}_async", held(name, getattr(obstore, f"{name}_async")))
        sleeper = pool.submit(commit, old, hello, 2, *stale, flush=True)
        try:
            assert asleep.wait(60)
            overtaken.set()
            blocks = [wire.block(range(2, 2 + rows), np.zeros(rows))] if rows else []
            commit(take_over(store, hello.run), hello, 2, *blocks, ending=wire.FINISHED)
        finally:
            awake.set_result(None)
        with pytest.raises(SupersededError):
            sleeper.result()

    with xarray.open_datatree(bucket.zarr(hello.run), engine="zarr", consolidated=False) as tree:
        assert (tree.attrs["status"], tree.attrs["commit"]["epoch"]) == ("finished", 2)
        found = [tree["x"][name].values.tolist() for name in ("step", "chain", "value")]
        assert found == [list(range(2 + rows)), [0] * (2 + rows), [0] * (2 + rows)]
        assert not any(node.sizes.get("row") for node in tree.children.values() if node.name != "x")


@pytest.mark.parametrize(
    ("verb", "key", "rows"),
    [
        ("get", "x/value/c.0", 4),
        ("put", "x/value/c.0", 1),
        ("put", "x/chain/c.1", 4),
        ("put", "x/step/zarr.json", 0),
        ("put", "x/step/zarr.json", 2),
        ("put", "y/zarr.json", 1),
        ("put", "y/value/zarr.json", 1),
        ("put", "zarr.json", 1),
    ],
)
def test_a_paused_server_cannot_damage_a_run_that_it_has_lost(
    store, bucket, monkeypatch, verb, key, rows
):
    wake_late(store, bucket, monkeypatch, verb, key, rows)


def test_that_test_notices_when_two_writes_can_have_the_same_bytes(store, bucket, monkeypatch):
    monkeypatch.setattr(
        secrets, "token_bytes", lambda n, real=secrets.token_bytes: bytes(n) if n == 4 else real(n)
    )

    with pytest.raises(AssertionError, match=r"\[0, 1, 2\]"):
        wake_late(store, bucket, monkeypatch, "put", "x/value/c.0", 1)


@pytest.mark.parametrize("lands", [False, True], ids=["refused", "answer lost"])
def test_a_commit_can_be_repeated_whichever_write_failed(store, bucket, monkeypatch, lands):
    (ledger, hello), put, steps = begin(store), obstore.put_async, itertools.count(2)

    async def failing(key, objects, path, *arguments, **options):
        if not path.endswith(f"{hello.run}/{key}"):
            return await put(objects, path, *arguments, **options)
        if lands:
            await put(objects, path, *arguments, **options)
        raise obstore.exceptions.GenericError("timed out")

    for number, key in enumerate(["x/value/c.0", "x/step/zarr.json", "zarr.json"], 2):
        with monkeypatch.context() as patch:
            patch.setattr(obstore, "put_async", functools.partial(failing, key))
            with pytest.raises(OutageError, match="timed out"):
                commit(ledger, hello, number, wire.block([next(steps)]), flush=True)
        commit(ledger, hello, number)
    commit(ledger, hello, 9, ending=wire.FINISHED)

    assert bucket.stored(hello.run)["x"].value.tolist() == [0, 0, 1, 1.5, 2]


def test_a_series_that_a_dead_server_began_keeps_its_folder_and_no_other_takes_it(store, bucket):
    dead, hello = begin(store)
    for name in ("y", "z"):
        folder = dead.stored.add_series(wire.block([0], name=name).series)
        step, chain, *rest = wire.block([9], name=name).columns
        dead.stored.series[folder].write(0, [(step, chain, chain, *rest)], exact=True)

    blocks = [wire.block([1], {"a": np.ones(1)}, name="z"), wire.block([2], name="y")]
    commit(take_over(store, hello.run), hello, 2, *blocks, ending=wire.FINISHED)

    stored = bucket.stored(hello.run)
    assert list(stored.attrs["commit"]["series"]) == ["x", "z_2", "y"]
    assert stored["y"].step.tolist() == [2]
    assert [each.step.tolist() for each in stored.siblings("z")] == [[], [1]]


def test_a_chunk_that_is_wrongly_reported_missing_is_not_filled_with_zeros(
    store, bucket, monkeypatch
):
    _, hello = begin(store)
    ledger, get = take_over(store, hello.run), obstore.get_async

    async def missing(objects, path, **options):
        return await get(objects, path.replace("step/c.0", "nothing"), **options)

    with monkeypatch.context() as patch:
        patch.setattr(obstore, "get_async", missing)
        with pytest.raises(OutageError):
            commit(ledger, hello, 2, wire.block([2]))
    commit(ledger, hello, 3, ending=wire.FINISHED)

    assert bucket.stored(hello.run)["x"].step.tolist() == [0, 1, 2]


def test_a_large_config_goes_with_the_run_to_its_next_owner_and_leaves_no_file(store, bucket):
    (old, hello), config = begin(store), {"text": "long " * 5000}
    commit(old, hello, 2, revisions=(RunUpdate(config=config),))
    parts = lambda: obstore.list(bucket.objects(), f"{hello.run}/.aside").collect()
    assert parts()

    commit(take_over(store, hello.run), hello, 3, ending=wire.FINISHED)

    assert bucket.stored(hello.run).attrs["config"] == config
    assert not parts()


def test_of_concurrent_conditional_writes_the_s3_server_lets_one_through(bucket):
    async def race(tag):
        puts = (fence.put_if(objects, "key", secrets.token_bytes(8), tag) for _ in range(3))
        return [tag for tag in await asyncio.gather(*puts) if tag]

    objects = bucket.objects()
    (first,) = asyncio.run(race(None))

    assert len(asyncio.run(race(first))) == 1


def test_a_store_that_ignores_conditions_is_refused(bucket, monkeypatch):
    put = obstore.put_async
    monkeypatch.setattr(obstore, "put_async", lambda *arguments, mode: put(*arguments))

    with pytest.raises(StoreError, match="If-Match"):
        Store(bucket.url)
