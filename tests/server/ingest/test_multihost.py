"""Multi-host jobs, spoken by hand: who shares a run, and what that run's status is."""

import json
from contextlib import ExitStack, closing

import pytest

from monitor_core.protocol.records import Ending
from monitor_core.store.root import Store
from monitor_server.ingest import multihost

from harness import wire
from harness.stored import Stored
from harness.wire import Wire, block, job_hello


def run_of(server, hello):
    with Wire(server, hello) as writer:
        writer.commit(1, ending=wire.FINISHED)
        return writer.welcome.run


@pytest.mark.parametrize(
    ("index", "fields", "joins"),
    [
        (2, {}, True),
        (2, {"alive": (11, 500)}, True),
        (2, {"contacts": ()}, True),
        (0, {}, True),
        (1, {}, False),
        (2, {"alive": (60, 70)}, False),
        (2, {"contacts": ("elsewhere",)}, False),
        (2, {"key": "other"}, False),
        (2, {"by_hand": True}, False),
        (0, {"by_hand": True}, True),
    ],
    ids=str,
)
def test_a_writer_joins_only_a_job_that_could_be_its_own(server, index, fields, joins):
    ticket = wire.ticket(contacts=("coordinator", "peer"), by_hand=False)
    first = run_of(server, job_hello(1, ticket))
    hello = job_hello(index, ticket.model_copy(update={"contacts": ("coordinator",), **fields}))

    assert run_of(server, hello) == (first if joins else hello.run)
    assert run_of(server, hello) == (first if joins else hello.run)  # when it connects again


def test_a_resumed_job_is_one_new_attempt(server):
    run_id = None
    for attempt in range(3):
        ticket = wire.ticket(key="resumed", alive=(100 * attempt, 100 * attempt + 10))
        for index in (0, 1):
            hello = job_hello(index, ticket, run=run_id if attempt else None, resumed=attempt > 0)
            with Wire(server, hello) as writer:
                writer.commit(1, block([attempt], chain=index), ending=wire.FINISHED)
            run_id = writer.welcome.run

    assert Stored(server.store / run_id)["x"].attempt.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        (["finished", "finished"], "finished"),
        (["failed", "finished"], "failed"),
        (["stopped", "failed"], "failed"),
        (["finished", None], "lost"),
        (["failed", None], "failed"),
    ],
    ids=str,
)
def test_a_job_runs_until_all_have_ended_and_ends_as_the_worst(server, endings, status):
    ticket = wire.ticket()
    with ExitStack() as stack:
        writers = [
            stack.enter_context(Wire(server, job_hello(n, ticket, live=False))) for n in (0, 1)
        ]
        for writer, ending in zip(writers, endings, strict=True):
            assert server.run(writers[0].id)["status"] == "running"
            writer.commit(1, ending=ending and Ending(status=ending, error=f"it {ending}"))

    run = server.await_run(writers[0].id, status=status)
    assert status != "failed" or run["error"] == "it failed"


def test_a_stop_reaches_a_process_that_connects_later(server):
    ticket = wire.ticket()
    with Wire(server, job_hello(0, ticket)) as early:
        early.beat("stop")
        server.await_run(early.id, stoppable=True)
        server.http.post(f"/api/runs/{early.id}/stop").raise_for_status()

        with Wire(server, job_hello(1, ticket)) as late:
            assert late.welcome.controls.stop


def test_a_process_joins_a_job_that_the_first_release_stored(tmp_path):
    job = {"id": "w0", "run": "old", "alive": [0, 10], "contacts": [], "seats": {0: ["w0", True]}}
    ticket = wire.ticket()
    with closing(Store(tmp_path)) as store:
        store.revise_jobs(ticket.key, lambda _: json.dumps({"jobs": [job]}).encode())

        joined = [multihost.join_job(store, job_hello(index, ticket)).run for index in (0, 1)]

        stored = json.loads(store.revise_jobs(ticket.key, lambda _: None))
    assert [run == "old" for run in joined] == [False, True]
    assert stored["jobs"][0]["seats"].keys() == {"0", "1"}
