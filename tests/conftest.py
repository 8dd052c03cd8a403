import gc
import itertools
import multiprocessing.forkserver
import os
import socket
import textwrap
import zlib
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import monitor_client as mc

from harness.processes import Process, Server, environment
from harness.stored import Stored

jax.config.update("jax_num_cpu_devices", 4)
if jax.__version_info__ >= (0, 11):  # see "What JAX does to recorded code" in docs/recording.md
    flag = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=0"
    os.environ.setdefault("XLA_FLAGS", flag)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

NOWHERE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases marked thorough")
    parser.addoption(
        "--sample", action="store_true", help="run a third of the cases, fewer if costly"
    )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("thorough") and not config.getoption("--thorough"):
            return False
        if not config.getoption("--sample") or item.get_closest_marker("unsampled"):
            return True
        # By its own name, so that a new test changes nothing for the others.
        return zlib.crc32(item.name.encode()) % (6 if item.get_closest_marker("costly") else 3) == 0

    wanted = {item: is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fails a test that opened a run with no server: its rows would only have been spooled."""
    report = yield
    url = item.config.stash.get(NOWHERE, None)
    said = "".join(text for _, text in report.get_sections(f"Captured stderr {report.when}"))
    if report.passed and f"recording to {url}/" in said:
        report.outcome = "failed"
        report.longrepr = "This test opened a run, but has no server. Ask for the fixture `server`."
    return report


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """Each compiled kernel takes memory maps, and XLA aborts when it gets no more (65,530)."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by the tests that do it no harm."""
    server = Server(tmp_path_factory.mktemp("server")).start()
    yield server
    server.kill()
    assert "Traceback" not in server.process.stderr


@pytest.fixture(scope="session")
def forks():
    """Forked from a process that has done the imports, a start takes a tenth as long."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.warm"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture
def new_server(tmp_path):
    """Makes servers, not yet started."""
    servers = []

    def make(*flags, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", *flags, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture(scope="session", autouse=True)
def nowhere(tmp_path_factory, pytestconfig):
    """An address with no server. Its port is held, so that nothing else can answer there.

    It and a spare spool replace the user's own settings, also for fixtures of a wider scope.
    """
    with socket.socket() as held, pytest.MonkeyPatch.context() as patch:
        held.bind(("127.0.0.1", 0))
        url = pytestconfig.stash[NOWHERE] = f"http://127.0.0.1:{held.getsockname()[1]}"
        for name in [name for name in os.environ if name.startswith("JAX_MONITOR_")]:
            patch.delenv(name)
        patch.setenv("JAX_MONITOR_URL", url)
        patch.setenv("JAX_MONITOR_SPOOL", str(tmp_path_factory.mktemp("spool")))
        yield url


@pytest.fixture(autouse=True)
def spool(request, tmp_path, monkeypatch):
    """The test's own spool. Its runs go to ``server`` if it, or a fixture of its, asks for it."""
    folder = tmp_path / "spool"
    monkeypatch.setenv("JAX_MONITOR_SPOOL", str(folder))
    if "server" in request.fixturenames:
        monkeypatch.setenv("JAX_MONITOR_URL", request.getfixturevalue("server").url)
    return folder


@pytest.fixture
def record(server):
    """Calls a function inside a run. Returns the stored run, with the function's ``result``."""

    def call(function, *arguments):
        with mc.run("test") as run:
            result = function(*arguments)
        stored = Stored(server.store / run.id)
        stored.result, stored.id = result, run.id
        return stored

    return call


@pytest.fixture
def script(tmp_path, server, spool):
    """Starts a user's script, with mc, jax, jnp and np imported."""
    processes, numbers = [], itertools.count()
    imports = "import jax, jax.numpy as jnp, numpy as np, monitor_client as mc\n"

    def start(code, *arguments, name=None, **settings):
        path = tmp_path / f"{name or f'script{next(numbers)}'}.py"
        settings = {"url": server.url, "spool": spool, **settings}
        processes.append(Process(path, imports + textwrap.dedent(code), *arguments, **settings))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
