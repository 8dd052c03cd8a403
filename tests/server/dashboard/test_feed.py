import json

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from monitor_server.dashboard.charts.spans import Spans

from harness import feeds, wire
from harness.processes import until
from harness.wire import Wire, block


def subscribe(socket, leaf=0):
    subject = {"kind": "lines", "folder": "x", "leaf": leaf, "chains": [0]}
    socket.send(json.dumps({"panels": [{"id": 7, "subject": subject}]}))


def spans_until(socket, rows):
    return Spans(*np.concatenate([cells for _, cells in feeds.updates(socket, rows)]).T)


def test_a_viewer_gets_history_then_live_rows_with_no_gap_and_no_repeat(server):
    with Wire(server) as writer:
        writer.commit(1, block(range(100)))
        writer.send(2, block(range(100, 200)))
        with wire.open_socket(server, f"api/runs/{writer.id}/live") as viewer:
            subscribe(viewer)
            for step in range(200, 260):
                (writer.commit if step % 7 == 0 else writer.send)(step, block([step]))

            spans = spans_until(viewer, 260)

    assert np.transpose([spans.last_x, spans.last, spans.rows]).tolist() == [
        [s, s / 2, 1] for s in range(260)
    ]


def test_a_viewer_sees_one_curve_and_the_new_dtype_when_a_series_widens(server):
    with Wire(server) as writer, wire.open_socket(server, f"api/runs/{writer.id}/live") as page:
        writer.commit(1, wire.numbers([0, 1], [0, 1]))
        layouts = (each for message in page for each in json.loads(message)["layouts"])
        assert next(layouts)["leaves"][0]["dtype"] == "int64"
        with wire.open_socket(server, f"api/runs/{writer.id}/live") as viewer:
            subscribe(viewer)
            assert spans_until(viewer, 2).last.tolist() == [0, 1]

            writer.send(2, wire.numbers([2], [2]), wire.numbers([3], [0.5]))

            assert spans_until(viewer, 4).last.tolist()[-2:] == [2, 0.5]
        assert next(layouts)["leaves"][0]["dtype"] == "float64"
        assert [each["folder"] for each in server.run(writer.id)["layouts"]] == ["x"]


def test_a_viewer_that_never_reads_does_not_hold_up_ingest(server):
    picture = np.random.default_rng(0).random((1, 128, 128))
    with Wire(server) as writer:
        writer.commit(1, block([0], picture))
        with wire.open_socket(server, f"api/runs/{writer.id}/live", close_timeout=0) as viewer:
            plane = {"kind": "plane", "folder": "x", "leaf": 0, "chain": 0, "down": 0, "across": 1}
            panels = [{"id": n, "subject": plane} for n in range(200)]
            with viewer.recv_flow_control:  # 26 MB an update fills every buffer on the way
                viewer.send(json.dumps({"panels": panels}))
                for number in range(2, 12):
                    writer.commit(number, block([number], picture))

    assert server.run(writer.id)["rows"] == 11


def test_a_damaged_chunk_is_reported_to_its_panel(server):
    run_id = wire.store_run(server, block([0]))
    (server.store / run_id / "x/value/c.0").write_bytes(b"junk")

    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:
        subscribe(viewer)
        failure = next(m["failure"] for m in map(json.loads, viewer) if "failure" in m)

    assert (failure["panel"], "cannot be read" in failure["problem"]) == (7, True)


def test_a_bad_subscription_closes_the_socket(server):
    with wire.open_socket(server, f"api/runs/{wire.store_run(server)}/live") as viewer:
        subscribe(viewer, leaf=-1)

        with pytest.raises(ConnectionClosed, match="not a subscription"):
            list(viewer)


def test_a_long_series_is_digested_before_anyone_looks(server):
    run_id = wire.store_run(server, block(range(200_000)))
    cached = lambda: (server.store / ".cache" / run_id).glob("?" * 32)
    until(lambda: any(b'"edges"' in path.read_bytes() for path in cached()))  # not a check's memo
    for chunk in (server.store / run_id / "x/value").glob("c.[012]"):
        chunk.write_bytes(b"junk")

    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:
        subscribe(viewer)
        spans = spans_until(viewer, 200_000)

    assert (spans.rows.sum(), spans.high.max()) == (200_000, 199_999 / 2)


def test_the_viewers_of_a_deleted_run_are_sent_away(server):
    run_id = wire.store_run(server, block([0]))
    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:
        viewer.recv(60)
        server.http.delete(f"/api/runs/{run_id}").raise_for_status()
        list(viewer)

    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:
        assert json.loads(viewer.recv(60))["absence"]["kind"] == "deleted"
