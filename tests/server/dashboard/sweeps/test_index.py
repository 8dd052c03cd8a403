"""What the list of runs works out in the background."""

import asyncio
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from monitor_core.health.findings import Report
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import Ending, FrameMetadata
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.dashboard.sweeps.index import SearchIndex
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs.ledger import Ledger, first_record
from monitor_server.runs.registry import Registry

from harness import wire

FINISHED = Ending(status="finished")


@pytest.fixture
def registry(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield Registry(store)


def add_run(registry, run_id, values, ending=FINISHED):
    """Its record has no results."""
    hello = wire.hello(run_id)
    ledger = Ledger(StoredRun.create(registry.store.files(run_id), first_record(hello)))
    ledger.add_writer(hello)
    block = wire.block(range(len(values)), np.array(values))
    ledger.accept(hello.writer, Frame(1, (block,), FrameMetadata(ending=ending)), 0)
    pending = ledger.pending()
    ledger.stored.commit(pending.attributes, pending.rows, trim=True)


def with_index(registry, use, report=None):
    async def main():
        scheduler = Scheduler(registry.traffic)
        index = SearchIndex(registry, scheduler, SimpleNamespace(report=report))
        try:
            return await asyncio.wait_for(use(index), 20)
        finally:
            await index.close()
            await scheduler.close()

    return asyncio.run(main())


async def first_results(registry, index):
    await registry.catalog.scan()
    while (results := (await index.finder()).runs[0].results) is None:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return results


def test_a_run_gets_nothing_from_a_deleted_one_that_had_its_id(registry, tmp_path):
    async def use(index):
        add_run(registry, "run", [100], ending=None)
        assert await first_results(registry, index) == {"x": (100, 100, 100)}
        shutil.rmtree(tmp_path / "run")
        add_run(registry, "run", [1, 2, 3], ending=None)
        assert await first_results(registry, index) == {"x": (3, 1, 3)}

    with_index(registry, use)


def test_results_come_back_with_a_run_s_lost_file(registry, tmp_path):
    async def use(index):
        add_run(registry, "run", [1, 2, 3])
        data = (chunk := tmp_path / "run/x/value/c.0").read_bytes()
        chunk.unlink()
        assert await first_results(registry, index) == {}
        chunk.write_bytes(data)
        assert await first_results(registry, index) == {"x": (3, 1, 3)}

    with_index(registry, use)


def test_a_run_that_cannot_be_judged_holds_up_no_other(registry):
    async def report(run):
        if run.id == "bad":
            raise PermissionError
        return Report(complete=True)

    async def use(index):
        return list(await index.outcomes(sorted(await registry.summaries(), key=lambda x: x.id)))

    for run_id in ("bad", "good"):
        add_run(registry, run_id, [0])

    assert with_index(registry, use, report) == ["good"]


def test_runs_that_are_asked_for_are_judged_before_the_rest_of_the_store(registry):
    judged, gate = [], asyncio.Event()

    async def report(run):
        await gate.wait()
        judged.append(run.id)
        return Report(complete=True)

    async def use(index):
        await index.finder(judged=True)
        gate.set()
        await index.outcomes([index.summaries["a"]])

    for run_id in "abcd":
        add_run(registry, run_id, [0])
    with_index(registry, use, report)

    assert judged == ["d", "a", "c", "b"]
