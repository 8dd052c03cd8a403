"""Users who share a machine. The tests that become `nobody` need root."""

import os
import socket
import struct
import subprocess
import sys

import pytest

import monitor_client as mc
from monitor_client import connection
from monitor_core import peers, settings
from monitor_server.cli import main

from harness import wire
from harness.processes import Process, Server
from harness.proxy import Proxy
from harness.stored import Stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a socket's user")
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="it becomes nobody")

NOBODY = 65_534
ASK = f"""
import os, socket, sys, encodings.idna
os.setuid({NOBODY})
for request in sys.argv[3:]:
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
        server.sendall(request.encode())
        print(server.recv(12)[-3:].decode())
"""
LISTENS_AS_NOBODY = f"""
import os
from monitor_server.cli import launch

def listen(*where, listen=launch._listen):
    os.seteuid({NOBODY})
    listener = listen(*where)
    os.seteuid(0)
    return listener

launch._listen = listen
"""
SQUATTER = f"""
import os, socket, sys, encodings.idna
os.setuid({NOBODY})
with socket.create_server(("127.0.0.1", 0)) as listener:
    print("port", listener.getsockname()[1])
    while True:
        with listener.accept()[0] as client:
            if request := client.recv(65536):
                print(request)
                with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as real:
                    real.sendall(request.replace(b"Host:", b"Connection: close\\r\\nHost:"))
                    client.sendall(real.makefile("rb").read())
"""
UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


def statuses_for_nobody(host, port, *requests):
    texts = [f"{line} HTTP/1.1\r\nHost: localhost\r\n{more}\r\n" for line, more in requests]
    said = subprocess.check_output([sys.executable, "-S", "-c", ASK, host, str(port), *texts])
    return list(map(int, said.split()))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("theirs"), ["--read-token", "to-read"]
    server = Server(folder, *flags, token="shared", prelude=LISTENS_AS_NOBODY).start()
    yield server
    server.kill()


@as_root
def test_another_user_can_neither_read_nor_change_nor_record(server):
    path = f"/api/runs/{wire.store_run(server, wire.block([0]))}"
    with socket.create_connection(("127.0.0.1", server.port)) as own:
        forwarded = f"X-Forwarded-For: 127.0.0.1:{own.getsockname()[1]}\r\n"
        statuses = statuses_for_nobody(
            *("127.0.0.1", server.port),
            *[("GET /", ""), (f"GET {path}", ""), (f"DELETE {path}", "")],
            *[(f"GET {path}", forwarded), ("GET /api/ingest", UPGRADE)],
            *[(f"GET {path}/live", UPGRADE), ("GET /api/health", "")],
        )

    assert statuses == [403] * 6 + [200]
    assert server.http.get(path, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 200
    with Proxy(server.port) as tunnel:
        assert connection.request(settings.server(tunnel.url), "GET", path[1:])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_kernel_names_only_the_sockets_that_a_process_holds(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        near = listener.getsockname()
        with socket.create_connection(near[:2]) as client:
            assert peers.is_own_server(client.getpeername())  # before it is accepted
            accepted, far = listener.accept()
            assert peers.is_own_client(near, far)
        with accepted:
            assert not peers.is_own_client(near, far)  # closed, and so shown as root's
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert not peers.is_own_client(far, near)  # only a listener is there
    assert not peers.is_own_server(near)


@as_root
@pytest.mark.parametrize("token", ["", "shared"])
def test_nothing_goes_to_another_user_s_port(theirs, tmp_path, monkeypatch, caplog, spool, token):
    """It even passes each request on to a server that has the token."""
    squatter = Process(tmp_path / "squatter.py", SQUATTER, theirs.port)
    try:
        port = squatter.expect(r"port (\d+)\n")[1]
        monkeypatch.setenv("JAX_MONITOR_URL", f"127.0.0.1:{port}")
        monkeypatch.setenv("JAX_MONITOR_TOKEN", token)
        with mc.run(config={"plan": "private"}) as run:
            mc.snapshot("x", 1, 0)
        with pytest.raises(OSError, match="another user holds the port"):
            mc.open_run(run.url)
        assert main(["runs"]) == main(["sync"]) == 1
    finally:
        squatter.kill()

    heard = squatter.stdout.splitlines()[1:]
    assert [line for line in heard if not token or "GET /api/proof?" not in line] == []
    assert "shared" not in squatter.stdout
    assert "another user holds the port" in caplog.text
    assert list(spool.glob(f"{run.id}.*"))


@as_root
def test_another_user_s_server_is_used_with_its_token(theirs, monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_TOKEN", "shared")
    with mc.run(server=theirs.url) as run:
        mc.snapshot("x", 1, 0)

    monkeypatch.setenv("JAX_MONITOR_TOKEN", "to-read")
    assert mc.open_run(run.url)["x"]["value"].item() == 1


def test_where_the_system_cannot_tell_only_a_browser_needs_the_token(tmp_path, monkeypatch):
    blind = "import platform; platform.release = lambda: 'microsoft'"
    (tmp_path / "sitecustomize.py").write_text(blind)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(peers, "can_tell", lambda: False)

    with mc.serve(tmp_path / "runs") as own, mc.run() as run:
        mc.snapshot("x", 1, 0)
        address = settings.server(own.url)
        assert settings.token_file(address.port).read_text() in own._repr_html_()
        with socket.create_connection((address.host, address.port)) as plain:
            plain.sendall(b"GET /api/runs HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert plain.recv(12).endswith(b"401")

    assert Stored(tmp_path / "runs" / run.id)["x"].value.tolist() == [1]
    assert not peers.is_own_server((address.host, address.port))
    assert not settings.token_file(address.port).exists()
