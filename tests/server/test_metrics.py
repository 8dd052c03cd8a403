from prometheus_client.parser import text_string_to_metric_families

from harness import wire
from harness.processes import until
from harness.wire import Wire, block


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("jax_monitor_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_rows_bytes_lag_connections_and_errors(new_server):
    server, frame = new_server().start(), wire.encode(1, block(range(7)), flush=True)
    with Wire(server) as writer, wire.open_socket(server, f"api/runs/{writer.id}/live") as viewer:
        viewer.recv(60)
        writer.send_bytes(frame)
        writer.receipt(lambda receipt: receipt.acked)
        found = scrape(server)
        assert (found["rows_total",], found["bytes_total",], found["runs",]) == (7, len(frame), 1)
        assert found["connections", "writer"] == found["connections", "viewer"] == 1
        assert found["ack_lag_seconds_sum",] > found["unacked_seconds",] == 0

        (server.store / writer.id).rename(server.store / "moved")
        writer.send(2, block([7]), flush=True)
        writer.receipt(lambda receipt: receipt.trouble)
        writer.send_bytes(b"not a frame")
        writer.receipt(lambda receipt: receipt.refusal)

    until(lambda: not scrape(server)["connections", "writer"])
    found = scrape(server)
    assert (found["rows_total",], found["errors_total", "refusal"]) == (7, 1)
    assert min(found["errors_total", "commit"], found["unacked_seconds",]) > 0
