import asyncio
import threading

import pytest

from monitor_server.diagnostics import scheduler as module
from monitor_server.diagnostics.scheduler import OverloadedError, Scheduler
from monitor_server.metrics import Traffic

from harness.processes import until


class Run:
    status, superseded, trouble = "running", False, None


def giving(result):
    def work():
        yield
        return result()

    return work


def in_parts(name, done):
    def work():
        for part in range(2):
            done.append(f"{name}{part}")
            yield

    return work


@pytest.fixture
def endless_rests(monkeypatch):
    for name, value in {"_TURN": 0, "_CREDIT": 0, "_LONGEST_REST": 1e6}.items():
        monkeypatch.setattr(module, f"{name}_SECONDS", value)
    monkeypatch.setattr(module, "_REST_PER_WORK", 1e12)


def end(scheduler, run):
    run.status = "finished"
    scheduler.on_commit(run)


def break_store(scheduler, run):
    run.trouble = "No space left on device"  # and no commit tells of it


@pytest.mark.parametrize("stop_writing", [end, break_store])
def test_the_background_rests_only_while_a_run_is_written_and_an_answer_never(
    endless_rests, stop_writing
):
    done = []

    async def main():
        scheduler, run = Scheduler(Traffic()), Run()
        scheduler.on_commit(run)
        for name in "ab":
            scheduler.submit(name, in_parts(name, done))
        await asyncio.to_thread(until, lambda: done)
        await scheduler.answer("k", 0, True, in_parts("answer", done))
        assert done == ["a0", "answer0", "answer1"]
        stop_writing(scheduler, run)
        await asyncio.to_thread(until, lambda: len(done) == 6)

    asyncio.run(main())

    assert done[3] == "b0"


def test_the_quick_lane_does_not_wait_for_the_slow_one():
    async def main():
        scheduler, release, done = Scheduler(Traffic()), threading.Event(), []
        scheduler.submit("k", giving(release.wait))
        scheduler.submit("k", in_parts("quick", done), "quick")
        try:
            return await asyncio.to_thread(until, lambda: done[1:])
        finally:
            release.set()

    assert asyncio.run(main()) == ["quick1"]


def test_a_job_that_is_asked_for_again_and_again_runs_once_more_even_after_a_fault():
    began, release, done = threading.Event(), threading.Event(), []

    def failing():
        began.set()
        release.wait()
        yield 1 / 0

    async def main():
        scheduler = Scheduler(Traffic())
        scheduler.submit("k", failing)
        await asyncio.to_thread(began.wait)
        for name in "abc":
            scheduler.submit("k", in_parts(name, done))
        release.set()
        await asyncio.to_thread(until, lambda: "c1" in done)

    asyncio.run(main())

    assert done == ["c0", "c1"]


def test_a_live_answer_is_shared_for_a_while_and_an_ended_run_gets_a_fresh_one(monkeypatch):
    monkeypatch.setattr(module, "_REPEAT_SECONDS", 1e6)

    async def main():
        scheduler, asked = Scheduler(Traffic()), [(1, True), (2, True), (3, False)]
        return [await scheduler.answer("k", n, live, giving(lambda n=n: n)) for n, live in asked]

    assert asyncio.run(main()) == [1, 1, 3]


def test_questions_do_not_pile_up():
    async def main():
        scheduler, release = Scheduler(Traffic()), threading.Event()
        ask = lambda key: scheduler.answer(key, 0, False, giving(release.wait))
        waiting = [asyncio.create_task(ask(key)) for key in range(16)]
        await asyncio.sleep(0)
        try:
            with pytest.raises(OverloadedError):
                await ask(16)
        finally:
            release.set()
        return await asyncio.gather(*waiting)

    assert asyncio.run(main()) == [True] * 16


def test_work_waits_for_a_burst_of_frames_to_pass():
    async def main():
        traffic, seen = Traffic(), []
        scheduler, look = Scheduler(traffic), giving(lambda: seen.append(traffic.heavy))
        scheduler.on_commit(run := Run())
        traffic.add(2**23)
        assert traffic.heavy
        scheduler.submit("job", look)
        await scheduler.answer("k", 0, True, look)
        await asyncio.to_thread(until, lambda: len(seen) == 2)
        end(scheduler, run)
        return seen

    assert asyncio.run(main()) == [False, False]


def test_a_server_that_stops_tells_whoever_waits_to_ask_again():
    def endless():
        while True:
            yield

    async def main():
        scheduler = Scheduler(Traffic())
        waiting = asyncio.create_task(scheduler.answer("table", 0, False, endless))
        await asyncio.sleep(0)
        await scheduler.refuse_waiting()
        with pytest.raises(OverloadedError):
            await waiting
        await scheduler.close()

    asyncio.run(main())
