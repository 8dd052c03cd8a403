"""A client and a server of different protocols refuse each other clearly, and lose no row."""

import json

import pytest

import monitor_client as mc
from monitor_core.protocol import messages
from monitor_core.protocol.messages import PROTOCOL
from monitor_server.cli import main

from harness import wire


@pytest.mark.parametrize(("version", "older"), [(PROTOCOL - 1, "client"), (PROTOCOL + 1, "server")])
def test_a_hello_of_another_version_is_told_which_side_to_upgrade(server, version, older):
    hello = wire.hello(version=version)

    with wire.open_socket(server, "api/ingest") as socket:
        socket.send(hello.model_dump_json())
        receipt = json.loads(socket.recv(60))

    assert f"upgrade jax-monitor on the {older}" in receipt["refusal"]
    assert "version" not in receipt
    assert not (server.store / hello.run).exists()


def test_a_receipt_that_names_no_protocol_is_of_an_older_server():
    receipt = messages.parse_receipt('{"acked": 3, "refusal": "unknown version"}')

    assert receipt.acked == 0
    assert "upgrade jax-monitor on the server" in receipt.refusal


def test_the_refusal_is_said_once_and_the_rows_wait_in_the_spool(new_server, server, spool, caplog):
    later = new_server(
        prelude="from monitor_core.protocol import messages\n"
        "messages.PROTOCOL += 1\n"
        "messages.Receipt.model_fields['protocol'].default += 1\n"
        "messages.Receipt.model_rebuild(force=True)\n"
    ).start()

    with mc.run(server=later.url) as run:
        mc.snapshot("x", 7, 0)

    assert caplog.text.count("upgrade jax-monitor on the client") == 1
    assert later.runs() == []
    assert main(["sync", str(spool), "--server", server.url]) == 0
    assert mc.open_run(server.store / run.id)["x"]["value"].values.tolist() == [[7]]
