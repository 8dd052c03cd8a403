import json

import numpy as np

import monitor_client as mc

from harness import runs, wire
from harness.processes import until
from harness.runs import rows


def binned(server):
    return [run["id"] for run in server.http.get("/api/bin").json()]


def test_a_run_in_the_bin_is_deleted_to_all_else_and_comes_back_as_it_was(server):
    run_id = runs.store(server, rows(range(3), np.arange(3.0)))
    path = f"/api/runs/{run_id}"
    server.http.patch(path, json={"tags": ["kept"], "note": "Mine."})
    before = server.run(run_id)

    assert server.http.post(f"{path}/bin").status_code == 204

    assert [server.http.request(m, path).status_code for m in ("GET", "DELETE")] == [404, 404]
    assert run_id not in mc.list_runs(source=server.store).index
    with runs.writer(server, run=run_id, resumed=True) as writer:
        assert writer.welcome.deleted
    assert server.http.post(f"/api/bin/{run_id}/restore").status_code == 204
    assert server.run(run_id) == before
    assert mc.open_run(server.store / run_id)["x"]["value"].values.tolist() == [[0, 1, 2]]
    assert server.http.post(f"/api/bin/{run_id}/restore").status_code == 404

    server.http.post(f"{path}/bin")
    with runs.writer(server, run=run_id, resumed=True, restore=True) as writer:
        writer.commit(1, rows([3], np.ones(1)))
        assert server.http.post(f"{path}/bin").status_code == 409
        writer.commit(2, ending=wire.FINISHED)
    assert server.run(run_id)["rows"] == 4
    assert server.http.delete(path).status_code == 204
    assert run_id not in binned(server)


def test_the_bin_is_emptied_on_request_and_after_its_time(new_server):
    server = new_server().start()
    asked, old, recent = ids = [runs.store(server) for _ in range(3)]
    for run_id in ids:
        server.http.post(f"/api/runs/{run_id}/bin")

    assert server.http.delete(f"/api/bin/{asked}").status_code == 204
    assert server.http.delete("/api/bin/%2e%2e").status_code == 404
    assert binned(server) == [recent, old]
    server.stop()
    slip = server.store / ".bin" / old / "slip"
    slip.write_text(json.dumps(json.loads(slip.read_text()) | {"expires": 1}))
    server.start()

    until(lambda: [path.name for path in (server.store / ".bin").iterdir()] == [recent])


def test_a_blank_name_or_tag_is_refused(server):
    run_id = runs.store(server)

    for change in ({"name": " \t"}, {"tags": [" "]}, {"config": 3}, {}):
        assert server.http.patch(f"/api/runs/{run_id}", json=change).status_code == 422
    assert server.run(run_id)["name"] == "by hand"
