"""Two servers on one bucket and one Valkey. Each test says which one a request goes to."""

import json
import signal

import numpy as np
import obstore
import pytest
from websockets.exceptions import ConnectionClosed

import monitor_client as mc
from monitor_core.protocol import limits

from harness import runs, wire
from harness.hooks import Hook
from harness.processes import Server, cli, free_port, until
from harness.wire import Wire, block

UNHURRIED = """
from monitor_server.runs import committer as c; c._COMMIT_SECONDS = 600
from monitor_core.protocol import limits; limits.DISCONNECTED_SECONDS = 1
"""


@pytest.fixture(scope="module")
def shared(new_bucket):
    return new_bucket()


@pytest.fixture(scope="module")
def member(tmp_path_factory, shared, valkey):
    """Starts a server that commits only when it is asked to."""
    servers = []

    def start(*more):
        folder, flags = tmp_path_factory.mktemp("member"), ["--valkey", valkey.url, *more]
        options = {"store": shared.url, "env": shared.seaweed.settings(), "prelude": UNHURRIED}
        servers.append(Server(folder, *flags, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()
    assert [s.process.stderr for s in servers if "Traceback" in s.process.stderr] == []


@pytest.fixture(scope="module")
def a(member):
    return member()


@pytest.fixture(scope="module")
def b(member):
    return member()


def listed(server, run_id):
    return next((run for run in server.runs() if run["id"] == run_id), {})


def shown_until(viewer, rows):
    """Reads the live feed until its state has that many rows."""
    while True:
        message = viewer.recv(60)
        if isinstance(message, str) and json.loads(message).get("state", {}).get("rows") == rows:
            return json.loads(message)["state"]


def test_writers_on_different_servers_write_one_run(a, b, shared):
    large = np.random.default_rng(0).random((3, limits.MIB))  # more than a tunnel holds at once
    with Wire(a, wire.job_hello(0, job := wire.ticket())) as first:
        with Wire(b, wire.job_hello(1, job)) as second:
            assert second.welcome.run == first.id
            for number in (1, 2):
                first.commit(number, block([number], chain=0))
                second.commit(number, block([number], chain=1))
            second.commit(3, block(range(3), large, name="large"), ending=wire.FINISHED)
        until(lambda: [p["connected"] for p in b.run(first.id)["processes"]] == [True, False])
        first.commit(3, ending=wire.FINISHED)

    stored = shared.stored(first.id)
    assert stored["x"].keys == [(0, 1), (1, 1), (0, 2), (1, 2)]
    assert np.array_equal(stored["large"].value, large)
    assert stored.attrs["status"] == "finished"


def test_a_viewer_on_the_other_server_sees_rows_before_their_commit(a, b, shared):
    with Wire(a) as writer, wire.open_socket(b, f"api/runs/{writer.id}/live") as viewer:
        writer.commit(1, block(range(3)))
        writer.receipt(lambda receipt: receipt.watched)
        writer.send(2, block(range(3, 6)), block([0], name="new"))
        shown_until(viewer, 7)
        assert shared.stored(writer.id).attrs["commit"]["series"]["x"]["rows"] == 3
        until(lambda: listed(b, writer.id).get("rows") == 7)

        writer.commit(3, block(range(6, 40)))
        writer.send(4, block(range(40, 50)))
        shown_until(viewer, 51)

        writer.commit(5, block([50]), ending=wire.FINISHED)
    b.await_run(writer.id, status="finished", rows=52)


def test_tags_are_added_through_either_server(a, b):
    with Wire(a) as writer:
        writer.commit(1, block([0]))
        for server, tag in [(a, "one"), (b, "two")]:
            server.http.patch(f"/api/runs/{writer.id}", json={"add_tags": [tag]})

        assert a.run(writer.id)["tags"] == ["one", "two"]


def test_signing_out_at_one_server_ends_the_feed_at_another(a, member):
    run_id = wire.store_run(a, block([0]))
    one, other = (member("--token", "sesame") for _ in range(2))
    one.http.post("/", data={"token": "sesame"})
    cookie = {"Cookie": "=".join(*one.http.cookies.items())}

    with wire.open_socket(other, f"api/runs/{run_id}/live", additional_headers=cookie) as tab:
        tab.recv()
        one.http.post("/sign-out")
        with pytest.raises(ConnectionClosed, match="1008"):
            list(tab)

    assert other.http.get("/api/runs", headers=cookie).status_code == 401
    for server in (one, other):
        server.stop()


def test_stop_rename_amend_read_and_delete_work_through_the_other_server(a, b, shared):
    with Wire(a) as writer:
        path = f"/api/runs/{writer.id}"
        writer.commit(1, block([0, 1]))
        assert "does not listen" in b.http.post(f"{path}/stop").json()["detail"]
        assert b.http.delete(path).status_code == 409
        assert b.http.patch(path, json={"name": "live"}).json()["name"] == "live"
        assert mc.open_run(f"{b.url}/runs/{writer.id}")["x"]["value"].values.tolist() == [[0, 0.5]]
        assert b.http.post(f"{path}/describe", json={"series": "y"}).status_code == 409
        b.http.post(f"{path}/describe", json={"series": "x", "warmup": 1}).raise_for_status()
        b.http.post(f"{path}/mute", json={"kind": "ess"}).raise_for_status()
        for server in (a, b):
            server.await_run(
                writer.id,
                described={"x": {"draws": None, "warmup": 1}},
                muted_findings=[{"kind": "ess", "series": None, "leaf": None}],
            )

        writer.beat("stop")
        b.await_run(writer.id, stoppable=True)
        assert b.http.post(f"{path}/stop").status_code == 202
        writer.receipt(lambda receipt: receipt.controls.stop)
        b.await_run(writer.id, stopping=True, name="live")
        writer.commit(2, ending=wire.FINISHED)

    for here, there in ((b, a), (a, b)):
        here.http.patch(path, json={"name": here.url}).raise_for_status()
        until(lambda: listed(there, writer.id)["name"] == here.url)  # noqa: B023
        there.await_run(writer.id, name=here.url, status="finished")
    assert b.http.delete(path).status_code == 204
    until(lambda: not listed(a, writer.id) and a.http.get(path).status_code == 404)
    for server in (a, b):
        with Wire(server, writer.hello) as late:
            assert late.welcome.deleted
    assert obstore.list(shared.objects(writer.id)).collect() == []

    wire.store_run(a, block([2]), run=writer.id, restore=True)
    assert shared.stored(writer.id)["x"].step.tolist() == [2]


def test_a_run_is_renamed_binned_restored_and_purged_by_either_server(a, b, shared, monkeypatch):
    for name, value in shared.seaweed.settings().items():
        monkeypatch.setenv(name, value)
    with Wire(a) as writer:
        path, search = f"/api/runs/{writer.id}", {"query": f"id={writer.id} x.max=2 tag=kept"}
        writer.commit(1, block([0, 4, 2]))
        assert b.http.patch(path, json={"name": "both", "tags": ["kept"]}).status_code == 200
        until(lambda: b.http.get("/api/search", params=search).json()["matches"])
        assert b.http.post(f"{path}/bin").status_code == 409
        writer.commit(2, ending=wire.FINISHED)
    in_bucket = lambda: mc.list_runs(writer.id, source=shared.url)

    for here, there in ((b, a), (a, b)):
        assert here.http.post(f"{path}/bin").status_code == 204
        assert not listed(here, writer.id)
        until(lambda: not listed(there, writer.id) and there.http.get(path).is_error)  # noqa: B023
        assert in_bucket().empty
        assert [run["name"] for run in there.http.get("/api/bin").json()] == ["both"]
        assert there.http.post(f"/api/bin/{writer.id}/restore").status_code == 204
        assert listed(there, writer.id)["tags"] == ["kept"]
        until(lambda: listed(here, writer.id))  # noqa: B023
        assert in_bucket()[["name", "x", "x.min"]].values.tolist() == [["both", 2, 0]]

    wire.store_run(a, block([6]), run=writer.id, resumed=True)
    assert shared.stored(writer.id)["x"].step.tolist() == [0, 4, 2, 6]
    assert a.http.post(f"{path}/bin").status_code == 204
    assert b.http.delete(f"/api/bin/{writer.id}").status_code == 204
    assert a.http.get("/api/bin").json() == []
    assert obstore.list(shared.objects(writer.id)).collect() == []


def test_a_page_that_is_open_on_one_server_follows_a_run_that_resumes_on_the_other(a, b):
    run_id = wire.store_run(b, block([0]))
    with wire.open_socket(b, f"api/runs/{run_id}/live") as viewer:
        shown_until(viewer, 1)
        with Wire(a, wire.hello(run_id, resumed=True)) as writer:
            writer.send(1, block([1]))

            assert shown_until(viewer, 2)["status"] == "running"


def test_a_server_that_drains_acknowledges_what_it_holds_and_hands_its_runs_over(member, b, shared):
    leaving, hello = member(), wire.hello()
    with Wire(leaving, hello) as writer:
        writer.commit(1, block([0]))
        writer.send(2, block([1]))
        leaving.await_run(hello.run, rows=2)

        leaving.process.signal(signal.SIGTERM)

        writer.receipt(lambda receipt: receipt.acked == 2)
    leaving.process.popen.wait(60)
    with Wire(b, hello) as writer:
        assert writer.welcome.acked == 2
        writer.commit(3, block([2]), ending=wire.FINISHED)
    assert shared.stored(hello.run)["x"].step.tolist() == [0, 1, 2]


def test_a_client_notices_nothing_of_a_drain(member, b, shared, caplog):
    leaving = member()
    with Wire(leaving) as first, mc.run(server=b.url, resume=first.id) as run:
        mc.snapshot("x", 0.0, 0)
        run.flush()
        leaving.stop()
        mc.snapshot("x", 1.0, 1)

    assert shared.stored(run.id)["x"].step.tolist() == [0, 1]
    assert caplog.messages == []


def test_rows_that_died_with_a_server_are_withdrawn_and_its_run_is_found_lost(member, b):
    dying = member()
    with Wire(dying) as writer, wire.open_socket(b, f"api/runs/{writer.id}/live") as viewer:
        writer.commit(1, block([0]))
        writer.send(2, block([1]))
        shown_until(viewer, 2)

        dying.kill()

        with pytest.raises(ConnectionClosed):
            shown_until(viewer, -1)
    until(lambda: listed(b, writer.id)["status"] == "lost")
    assert b.run(writer.id)["rows"] == 1


def test_an_absent_valkey_is_reported_at_the_start_without_its_password(bucket):
    address = f"valkey://:hunter2@127.0.0.1:{free_port()}"

    result = cli("serve", "--port", 0, "--store", bucket.url, valkey=address)

    assert (result.returncode, "Valkey cannot be reached" in result.stderr) == (1, True)
    assert "hunter2" not in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.thorough
def test_a_finding_is_shown_by_all_and_told_once_across_a_change_of_leader(member, a):
    hello = wire.hello()
    with Hook() as hook:
        first, second = (member("--notify", hook.url) for _ in range(2))
        with Wire(first, hello) as writer:
            writer.commit(1, block([0, 1], np.array([1, np.nan])))
            hook.expect(hello.run, "non_finite")
            until(lambda: "non_finite" in runs.findings(a, hello.run))
            assert not list(a._folder.glob(f"cache/**/.cache/{hello.run}"))
            first.stop()
        with Wire(second, hello) as writer:
            writer.commit(2, ending=wire.FINISHED)
        hook.expect(hello.run, "finished")
        second.stop()

    assert [kind for kind in hook.kinds(hello.run) if kind != "lost"] == ["non_finite", "finished"]
    assert list(runs.findings(a, hello.run)) == ["non_finite"]
