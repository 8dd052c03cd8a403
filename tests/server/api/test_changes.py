"""PATCH, and what any request may carry."""

import http.client
import json

import psutil
import pytest

from monitor_core.protocol.limits import MIB

from harness import wire


@pytest.fixture
def path(server):
    return f"/api/runs/{wire.store_run(server, wire.block([0]))}"


def test_no_secret_is_stored_through_any_field(server, path):
    changes = {
        "name": "token=hunter1",
        "note": "password: hunter2",
        "tags": ["https://hunter3@example.org"],
        "add_tags": ["api_key=hunter4"],
        "config": {"password": "hunter5", "argv": ["--secret", "hunter6"], "pad_token": "<pad>"},
    }

    answer = server.http.patch(path, json=changes).raise_for_status()

    stored = server.http.get(f"{path}/zarr/zarr.json").text
    assert ("hunter" in stored + answer.text, "<pad>" in stored) == (False, True)


def test_tags_are_added_and_removed_beside_the_others(server, path):
    change = lambda **changes: server.http.patch(path, json=changes)
    change(tags=["a, b", "old"])

    assert change(add_tags=["new", "a, b"], remove_tags=["old"]).json()["tags"] == ["a, b", "new"]
    assert "over 64 tags" in change(add_tags=list(map(str, range(63)))).json()["detail"]
    assert change(remove_tags=["new", "a, b"]).json()["tags"] == []


@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body_is_refused_without_being_held(server, path, chunked):
    process = psutil.Process(server.process.popen.pid)
    before, grown = process.memory_info().rss, []

    def pieces():
        for _ in range(150):
            yield b" " * MIB
            grown.append(process.memory_info().rss - before)

    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    length = {} if chunked else {"Content-Length": 150 * MIB}
    connection.request("PATCH", path, pieces(), {"Connection": "close", **length})
    with connection.getresponse() as answer:
        assert answer.status == 413
        assert "over the limit" in json.load(answer)["detail"]
    assert max(grown) < 50 * MIB


@pytest.mark.parametrize(
    "changes",
    [
        {"note": "mine" * 10_000},
        {"config": ["mine"]},
        {"config": {"mine": float("nan")}},
        {"tags": [["mine"]] * 10_000},
        {"mine": "mine"},
    ],
)
def test_a_refusal_repeats_no_input(server, path, changes):
    headers = {"Content-Type": "application/json"}

    answer = server.http.patch(path, content=json.dumps(changes), headers=headers)

    assert (answer.status_code, "mine" in answer.text) == (422, False)
    assert len(answer.text) < 2_000
