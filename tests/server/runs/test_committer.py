"""What a slow run costs the disk."""

import numpy as np

import monitor_client as mc

from harness import wire
from harness.stored import Stored

STINGY = """
    from monitor_server.runs import committer as c
    c._COMMIT_SECONDS = c._REST_PER_WORK = 0
    c._FREE_BYTES_PER_SECOND, c._LONGEST_FRUGAL_SECONDS = 1, 600
    c._BYTES_PER_NEW_BYTE = 0
"""


def test_rows_that_are_not_worth_a_commit_wait_until_someone_asks_for_them(new_server):
    server = new_server(prelude=STINGY).start()
    count = lambda source: mc.open_run(source)["x"].sizes["step"]
    with wire.Wire(server) as writer:
        writer.commit(1, wire.block([0]))
        writer.send(2, wire.block([1]))
        server.await_run(writer.id, rows=2)

        assert [writer.receipt().acked for _ in range(2)] == [1, 1]
        assert count(server.store / writer.id) == 1
        assert count(f"{server.url}/runs/{writer.id}") == 2


def test_a_series_that_begins_slowly_gets_small_chunks(server):
    slow, fast = wire.block(range(20), name="slow"), wire.block(range(5000), name="fast")
    wide = wire.block([0], np.ones((1, 1024)), "wide")

    group = Stored(server.store / wire.store_run(server, slow, fast, wide)).group

    chunks = [group[f"{name}/value"].chunks for name in ("slow", "fast", "wide")]
    assert chunks == [(4096,), (65_536,), (32, 1024)]


def test_the_arrays_of_many_series_are_cut_to_their_length_only_by_a_flush(server):
    with wire.Wire(server) as writer:
        length = lambda: len(Stored(server.store / writer.id)["name 7"].step)
        writer.send(1, *(wire.block([0], name=f"name {n}") for n in range(20)))
        writer.receipt(lambda receipt: receipt.acked)
        assert length() == 2

        writer.commit(2)
        assert length() == 1
