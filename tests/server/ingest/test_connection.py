import json
import struct

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

import monitor_client as mc
from monitor_core.protocol import limits

from harness import wire
from harness.stored import Stored
from harness.wire import Wire, block

SOUND = wire.encode(1, block([0]))


def claiming(payload_bytes):
    return SOUND[:16] + struct.pack("<Q", payload_bytes) + SOUND[24:]


def test_a_repeated_frame_is_skipped_also_after_a_restart(new_server):
    server, hello = new_server().start(), wire.hello()
    with Wire(server, hello) as writer:
        writer.send(1, block([0]))
        writer.send(1, block([0]))
        writer.commit(2, block([1]))
    server.kill()

    with Wire(server.start(), hello) as writer:
        assert writer.welcome.acked == 2
        writer.send(2, block([1]))
        writer.commit(3, block([2]), ending=wire.FINISHED)

    assert Stored(server.store / hello.run)["x"].step.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"hi", "shorter than its header"),
        (b"\x80\x04" + bytes(60), "not a jax-monitor frame"),
        (SOUND[:-1], "header promises"),
        (SOUND + b"\0", "header promises"),
        (SOUND[:-1] + b"\1", "checksum"),
        (claiming(limits.GIB), "header promises"),
        (claiming(2**60), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_closes_its_own_connection_and_no_other(server, data, reason):
    with Wire(server) as good, Wire(server) as bad:
        bad.send_bytes(data)

        assert reason in bad.receipt(lambda receipt: receipt.refusal).refusal
        with pytest.raises(ConnectionClosed):
            bad.socket.recv(60)
        good.commit(1, block([0]))
    assert (server.run(good.id)["rows"], server.run(bad.id)["rows"]) == (1, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"run": "../out"},
        {"run": "a\n"},
        {"version": 9},
        {"origin": {"started": 0, "config": [np.nan]}},
    ],
    ids=str,
)
def test_a_bad_hello_is_refused_and_makes_no_run(server, change):
    hello = wire.hello()
    with wire.open_socket(server, "api/ingest") as socket:
        socket.send(json.dumps(hello.model_dump() | change))

        assert json.loads(socket.recv(60))["refusal"]
    assert not (server.store / change.get("run", hello.run)).exists()


def test_a_writer_that_ignores_its_window_is_cut_off(new_server):
    stuck = """
        import time
        from monitor_core.store.run import StoredRun
        StoredRun.commit = lambda *_: time.sleep(600)
    """
    with Wire(new_server(prelude=stuck).start()) as writer:
        for number in range(1, 9):
            writer.send(number, block([number], np.ones((1, limits.WINDOW_BYTES // 8), "u1")))
        writer.send(9)

        assert "unacknowledged" in writer.receipt(lambda receipt: receipt.refusal).refusal


@pytest.mark.thorough
def test_a_row_of_a_gibibyte_passes(server):
    row = np.arange(limits.GIB // 4, dtype=np.uint32).reshape(2**14, 2**14)
    with mc.run() as run:
        mc.snapshot("x", row, 0)

    leaf = Stored(server.store / run.id).group["x/value"]
    assert np.prod(leaf.chunks) * 4 <= 4 * limits.MIB
    assert np.array_equal(leaf[0], row)


@pytest.mark.thorough
def test_five_thousand_leaves_pass(server):
    with mc.run() as run:
        mc.snapshot("x", {f"layer{n}": np.full(2, n) for n in range(5000)}, 0)

    folder = server.store / run.id
    assert len(list(folder.glob("x/layer*/c.0.0"))) == 5000
    assert Stored(folder).group["x/layer4321"][:].tolist() == [[4321, 4321]]
