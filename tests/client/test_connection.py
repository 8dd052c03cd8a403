import logging
import signal
import socket
import subprocess
import sys
import threading

import pytest

from monitor_client import connection
from monitor_core import settings


@pytest.fixture
def silent():
    """A port that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def address(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_request_goes_through_no_proxy_and_is_not_logged(server, silent, monkeypatch, caplog):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, address(silent))
    monkeypatch.setenv("no_proxy", "")
    with caplog.at_level(logging.INFO):
        caplog.clear()
        assert connection.request(settings.server(server.url), "GET", "api/health", timeout=10)

    assert not caplog.records


def test_a_server_that_does_not_answer_is_named_with_the_cause(silent):
    where = settings.server(address(silent))
    with pytest.raises(connection.NoServerError, match=r"no server answers at .*\(TimeoutError\)"):
        connection.request(where, "GET", "api/health", timeout=0.01)
    silent.close()
    with pytest.raises(connection.NoServerError, match=r"no server answers at .*refused"):
        connection.request(where, "GET", "api/health")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGUSR1")
def test_a_signal_handler_s_timeout_is_not_taken_for_the_socket_s(silent):
    def alarm(number, frame):
        raise TimeoutError("the program's own")

    def interrupt():
        with silent.accept()[0] as client:
            client.recv(4096)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            client.recv(4096)

    before = signal.signal(signal.SIGUSR1, alarm)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(TimeoutError, match="the program's own"):
            connection.request(settings.server(address(silent)), "GET", "api/health", timeout=10)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_opening_a_run_does_not_load_httpx():
    code = "import sys, monitor_client as mc; mc.run; assert 'httpx' not in sys.modules"

    subprocess.run([sys.executable, "-c", code], check=True)
