"""Work that nobody waits for gives way to ingest, and diagnostics are not worked out too often."""

import asyncio
import threading

import pytest
from pydantic import RootModel

from monitor_server.dashboard import chores
from monitor_server.dashboard.sampler.answers import Answers, OverloadedError
from monitor_server.traffic import Traffic

from harness.processes import until


class Run:
    status, superseded = "running", False


def test_chores_rest_while_a_run_is_written_and_go_on_when_it_ends(monkeypatch):
    monkeypatch.setattr(chores, "_REST_PER_WORK", 1e12)
    monkeypatch.setattr(chores, "_LONGEST_REST_SECONDS", 1e6)
    done, resting = [], asyncio.Event()

    class Rests(chores.Signal):
        async def wait(self, seconds):
            resting.set()
            await super().wait(seconds)

    monkeypatch.setattr(chores, "Signal", Rests)

    def job(name):
        for part in range(2):
            done.append(f"{name}{part}")
            yield

    async def main():
        worker, run = chores.Chores(Traffic()), Run()
        worker.notice(run)
        for name in "ab":
            worker.submit(name, lambda name=name: job(name))
        await resting.wait()
        assert done == ["a0"]
        run.status = "finished"
        worker.notice(run)
        await asyncio.to_thread(until, lambda: len(done) == 4)

    asyncio.run(main())

    assert done == ["a0", "b0", "a1", "b1"]


def test_a_live_answer_is_shared_for_a_while_and_an_ended_run_gets_a_fresh_one(monkeypatch):
    monkeypatch.setattr("monitor_server.dashboard.sampler.answers._SHORTEST_REST_SECONDS", 1e6)

    async def main():
        answers = Answers(Traffic())
        asked = [(1, True), (2, True), (3, False)]
        return [await answers.get("k", n, live, lambda n=n: RootModel(n)) for n, live in asked]

    assert asyncio.run(main()) == ["1", "1", "3"]


def test_questions_do_not_pile_up():
    async def main():
        answers, release = Answers(Traffic()), threading.Event()
        ask = lambda key: answers.get(key, 0, False, lambda: RootModel(release.wait()))
        waiting = [asyncio.create_task(ask(key)) for key in range(16)]
        await asyncio.sleep(0)
        try:
            with pytest.raises(OverloadedError):
                await ask(16)
        finally:
            release.set()
        return await asyncio.gather(*waiting)

    assert asyncio.run(main()) == ["true"] * 16


def test_diagnostics_wait_for_a_burst_of_frames_to_pass():
    async def main():
        traffic = Traffic()
        traffic.add(2**24)
        assert traffic.heavy
        return await Answers(traffic).get("k", 0, True, lambda: RootModel(traffic.heavy))

    assert asyncio.run(main()) == "false"
