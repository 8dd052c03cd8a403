import signal

import pytest

from harness import wire
from harness.hooks import Hook
from harness.processes import cli
from harness.stored import Stored


def test_the_server_never_imports_jax(new_server):
    server = new_server(prelude="import sys; sys.modules['jax'] = sys.modules['jaxlib'] = None")

    assert server.start().run(wire.store_run(server, wire.block([0])))["status"] == "finished"


def test_a_second_server_on_the_same_folder_or_port_is_refused(server, tmp_path):
    for arguments, message in [
        (["--store", server.store, "--port", 0], "already using"),
        (["--store", tmp_path, "--port", server.port], "--port"),
    ]:
        result = cli("serve", *arguments)
        assert (result.returncode, message in result.stderr) == (1, True)
        assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--port", "70000"], "not a port"),
        (["serve", "--port", "0", "--store", __file__], "cannot be written"),
        (["serve", "--port", "0", "--store", "ftp://bucket"], "s3://bucket/prefix"),
        (["serve", "--port", "0", "--valkey", "127.0.0.1:1"], "share a bucket"),
        (["serve", "--token", "a", "--read-token", "a"], "Change one"),
        (["serve", "--token", "a b"], "no spaces"),
        (["sync", "no/such/folder"], "not a folder"),
        (["sync", "--server", "a:b"], "host:port"),
        ([], "COMMAND"),
    ],
)
def test_a_bad_command_line_names_its_fix(arguments, message):
    result = cli(*arguments)

    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_what_the_server_holds_and_ends_it_quietly(new_server, number):
    unhurried = "from monitor_server.runs import committer as c; c._COMMIT_SECONDS = 600"
    server = new_server(prelude=unhurried).start()
    with wire.Wire(server) as writer:
        writer.commit(1, wire.block([0]))
        writer.send(2, wire.block([1]))
        server.await_run(writer.id, rows=2)

        server.process.signal(number)
        server.process.popen.wait(60)

    assert Stored(server.store / writer.id)["x"].step.tolist() == [0, 1]
    assert "Traceback" not in server.process.stderr


def test_the_public_address_may_come_from_the_environment(new_server):
    with Hook() as hook:
        settings = {"public_url": "https://example.org/monitor/", "notify": hook.url}
        run_id = wire.store_run(new_server(env=settings).start(), wire.block([0]))

        link = hook.expect(run_id, "finished")["url"]

    assert link == f"https://example.org/monitor/runs/{run_id}"
