"""A live run and a user's actions on it, on a real folder but with no server."""

import asyncio
import errno
import gc
import weakref
from contextlib import closing

import pytest

from monitor_core.protocol import limits
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import STEP
from monitor_core.protocol.messages import Controls, Heartbeat
from monitor_core.protocol.records import FrameMetadata
from monitor_core.store.root import Store
from monitor_server.runs import committer, summaries
from monitor_server.runs.actions import Actions, BusyRunError
from monitor_server.runs.registry import Registry, UnknownRunError

from harness import wire

HELLO = wire.hello("run")


def with_registry(test):
    def run(tmp_path, monkeypatch):
        async def main():
            with closing(Store(tmp_path / "runs")) as store:
                registry = Registry(store)
                async with asyncio.timeout(60):
                    await test(registry, monkeypatch)
                await registry.drain()
                await registry.close()

        monkeypatch.setattr(committer, "_COMMIT_SECONDS", 600)
        asyncio.run(main())

    return run


async def until(run, condition):
    while not condition():
        await run.changed.wait(60)


async def finish(registry):
    run = await registry.acquire("run", HELLO)
    with run.writer(HELLO) as writer:
        run.accept(writer, Frame(1, (wire.block([0]),), FrameMetadata(ending=wire.FINISHED)), 0)
        assert run.status == "running"
        await run.drain()
    assert run.status == "finished"
    return run


@with_registry
async def test_a_killed_writer_s_spool_is_committed_at_once_and_whole(registry, monkeypatch):
    monkeypatch.setattr(limits, "CHAIN_GAPS", 1)
    hello = wire.hello("run", live=False)
    run = await registry.acquire("run", hello)
    with run.writer(hello) as writer:
        await run.drain()

        run.accept(writer, Frame(1, (wire.block([0, 0, 0], chain=[0, 5, 9]),), FrameMetadata()), 0)

        await until(run, lambda: run.ledger.acked(hello.writer) == 1)
        assert run.freeze().rows["x"].committed == 3


@with_registry
async def test_rows_wait_for_their_commit_unless_a_flush_hurries_it(registry, monkeypatch):
    run = await registry.acquire("run", HELLO)
    with run.writer(HELLO) as writer:
        await run.drain()
        run.accept(writer, Frame(1, (wire.block([0]),), FrameMetadata()), 0)
        assert (run.freeze().rows["x"].committed, run.ledger.acked(HELLO.writer)) == (0, 0)

        run.accept(writer, Frame(2, (wire.block([1]),), FrameMetadata(flush=True)), 0)

        await until(run, lambda: run.ledger.acked(HELLO.writer) == 2)
        assert run.freeze().rows["x"].committed == 2


@with_registry
async def test_a_commit_that_fails_acknowledges_nothing_and_is_repeated(registry, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(committer, "RETRY_SECONDS", 0)
    run = await registry.acquire("run", HELLO)
    with run.writer(HELLO) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(run.ledger.stored, "commit", fail)
            run.accept(writer, Frame(1, (wire.block([0]),), FrameMetadata()), 0)
            await until(run, lambda: run.trouble)
            assert "No space left" in run.trouble
            assert run.ledger.acked(HELLO.writer) == 0

        await until(run, lambda: run.ledger.acked(HELLO.writer))
        assert (run.trouble, run.freeze().rows["x"].committed) == (None, 1)


@with_registry
async def test_a_frozen_run_stays_as_it_was(registry, monkeypatch):
    run = await registry.acquire("run", HELLO)
    with run.writer(HELLO) as writer:
        run.accept(writer, Frame(1, (wire.block([0, 1]),), FrameMetadata()), 0)
        frozen = run.freeze()
        later = wire.block([2], chain=1), wire.block([0], name="y")
        run.accept(writer, Frame(2, later, FrameMetadata(ending=wire.FINISHED)), 0)
        await run.drain()

    rows = frozen.rows["x"]
    assert (frozen.status, dict(frozen.chains)) == ("running", {"x": ((0, 0),)})
    assert rows.between(STEP, 0, rows.count).tolist() == [0, 1]


@with_registry
async def test_a_run_that_nobody_holds_is_closed_without_the_garbage_collector(
    registry, monkeypatch
):
    await finish(registry)
    gc.disable()
    try:
        run = weakref.ref(await registry.get("run"))
        await registry.summaries()  # lets the thread that read it drop its task
        assert run() is None
    finally:
        gc.enable()


@with_registry
async def test_a_control_is_taken_only_while_a_loop_heeds_it(registry, monkeypatch):
    actions, stop = Actions(registry), Controls(stop=True)
    run = await registry.acquire("run", HELLO)
    with run.writer(HELLO) as writer:
        with pytest.raises(BusyRunError, match=r"does not listen for a request to stop\. Have"):
            await actions.control("run", stop)

        run.on_message(writer, Heartbeat(heeds={"stop"}))
        await actions.control("run", stop)

        assert run.ledger.controls(HELLO.writer) == stop
        assert summaries.state(run).stoppable
    assert (summaries.state(run).stoppable, summaries.state(run).stopping) == (False, True)
    with pytest.raises(BusyRunError, match="is running"):
        await actions.delete("run")


@with_registry
async def test_a_run_that_has_ended_can_be_renamed_and_deleted_but_not_stopped(
    registry, monkeypatch
):
    actions, run = Actions(registry), await finish(registry)
    with pytest.raises(BusyRunError, match="is finished, so there is nothing to stop"):
        await actions.control("run", Controls(stop=True))
    assert (await actions.rename("run", "best")).name == "best"
    assert not registry.writing

    await actions.delete("run")

    assert (run.superseded, await registry.summaries()) == (True, [])
    with pytest.raises(UnknownRunError):
        await registry.get("run")
