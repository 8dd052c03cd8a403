import itertools
import shutil
import time

import numpy as np

from monitor_client.reading import sources
from monitor_core.protocol.records import Bar
from monitor_core.store.reader import RunReader

from harness import memory, runs, wire
from harness.processes import until


def test_a_finding_appears_while_the_run_goes_on_and_goes_when_its_rows_are_replaced(server):
    with runs.writer(server) as writer:
        writer.commit(1, runs.rows(range(9), np.ones(9)), time=time.time())
        assert runs.findings(server, writer.id) == {}

        writer.commit(2, runs.rows([9], np.array([np.nan])))
        until(lambda: "non_finite" in runs.findings(server, writer.id))

        writer.commit(3, runs.rows(range(5, 20), np.ones(15), fit=1), ending=wire.FINISHED)
        assert runs.findings(server, writer.id) == {}


def test_each_cut_has_its_own_report_and_a_folder_gives_the_same_without_a_server(server, tmp_path):
    draws = np.random.default_rng(0).normal(size=(4, 1000))
    draws[0, :300] += 9
    run_id = runs.store(server, runs.draws({"a": draws}))
    copy = RunReader(sources.locate(shutil.copytree(server.store / run_id, tmp_path / "copy")))

    assert list(runs.findings(server, run_id)) == ["r_hat", "ess"]
    assert runs.findings(server, run_id, warmup=300) == {}
    assert runs.health(server, run_id) == memory.report(copy.current).model_dump()


def test_a_run_is_judged_in_full_once_it_has_ended(server):
    with runs.writer(server) as writer:
        draws = np.random.default_rng(0).normal(size=(4, 40))
        writer.commit(1, runs.draws({"a": draws}), time=time.time())
        assert runs.findings(server, writer.id) == {}
        writer.commit(2, ending=wire.FINISHED)

    assert "ess" in runs.findings(server, writer.id)


def test_a_run_has_stalled_by_the_server_s_clock_and_until_it_is_heard_of(new_server):
    prelude = "from monitor_core.checks import stalled; stalled._SECONDS = 1.5"
    server = new_server(prelude=prelude).start()
    with runs.writer(server) as writer:
        bar = Bar(name="progress", chain=0, done=5, total=9, rate=None)
        behind, numbers = time.time() - 300, itertools.count(2)
        writer.commit(1, runs.rows(range(5), np.ones(5)), time=behind, bars=[bar])

        (alert,) = writer.receipt(lambda receipt: receipt.alerts).alerts
        assert (alert.scope.kind, "for 0 min" in alert.text) == ("stalled", True)

        def is_well_after_news():
            writer.commit(number := next(numbers), time=behind + number)
            return not runs.findings(server, writer.id)

        until(is_well_after_news, pause=0.2)


def test_a_writer_is_told_of_a_nan_in_uncommitted_rows_once_for_each_fit(server):
    def nan(fit):
        return runs.rows([0, 1], np.array([1, np.nan]), fit=fit)

    with runs.writer(server) as writer:
        for fit in range(2):
            writer.send(fit + 1, nan(fit))
            (alert,) = writer.receipt(lambda receipt: receipt.alerts).alerts
            assert (alert.scope.kind, alert.attempt) == ("non_finite", fit)
        writer.send(3, ending=wire.FINISHED)
        last = writer.receipt(lambda r: r.alerts or (r.acked == 3 and not r.examining))

    assert last.alerts == ()


def test_a_verdict_outlives_the_server_and_follows_mutes_and_descriptions(new_server):
    server = new_server().start()
    draws = np.random.default_rng(0).normal(size=(4, 1000)) + np.arange(4)[:, None]
    run_id = runs.store(server, runs.draws({"a": draws}, "state"))
    post = lambda action, body: server.http.post(f"/api/runs/{run_id}/{action}", json=body)
    assert runs.findings(server, run_id) == {}

    post("describe", {"series": "state", "draws": True})
    post("mute", runs.findings(server, run_id)["r_hat"]["scope"])
    report = runs.health(server, run_id)
    assert [finding["kind"] for finding in report["findings"]] == ["ess"]
    until(lambda: '"muted":[{' in (server.store / f".notes/runs/{run_id}/health").read_text())
    server.kill()

    assert server.start().http.get("/api/search").json()["health"] == {run_id: report}


def test_a_run_that_cannot_be_read_is_not_called_healthy(server, tmp_path):
    run_id = runs.store(server, runs.rows([0], np.ones(1)))
    copy = shutil.copytree(server.store / run_id, tmp_path / f"{run_id}-copy")
    (copy / "x/value/c.0").write_bytes(b"junk")
    shutil.move(copy, server.store)

    assert list(runs.findings(server, copy.name)) == ["unreadable"]
