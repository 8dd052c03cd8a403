"""A program written against a release keeps working with today's client and server."""

import json

import pytest
from websockets.sync.client import connect

from releases import known, recording, surface, trees
from releases.comparing import assert_served

PROGRAMS = [name for name in known.RUNS if name not in known.SPOOLED]


@pytest.fixture(scope="module")
def released_server(released, tmp_path_factory):
    server = released.server(tmp_path_factory.mktemp("released_server")).start()
    yield server
    server.kill()
    assert "Traceback" not in server.process.stderr


def test_the_released_programs_store_what_they_did_and_hear_a_stop(
    server, spool, tmp_path, request
):
    process = recording.start(trees.TODAY, tmp_path, PROGRAMS, server.url, spool)
    request.addfinalizer(process.kill)

    recording.ask_to_stop(process, server)

    ids = recording.ids(process)
    for name in PROGRAMS:
        assert_served(server, ids[name], name, known.RUNS[name])
    assert list(spool.iterdir()) == []


def test_every_function_class_argument_and_flag_is_still_there(released, tmp_path, request):
    code = "from releases import surface\nsurface.main()\n"
    processes = [released.process(tmp_path / "old.py", code)]
    processes.append(trees.TODAY.process(tmp_path / "new.py", code))
    for process in processes:
        request.addfinalizer(process.kill)

    old, new = (json.loads(process.finish().stdout) for process in processes)

    samples = {"mc.Run.flush", "mc.serve().close", "mc.integrations.optax.monitor"}
    assert old.keys() >= {*samples, "jax-monitor export", "jax-monitor serve --log-format json"}
    # Its default is now that of pm.sample, as was always promised. CHANGELOG.md has the upgrade.
    chains = "mc.integrations.pymc.sample had Argument(name='chains', position=None, required=False"
    # Whole leaves of a large model took gigabytes at every step. CHANGELOG.md has this upgrade too.
    reduce = (
        "mc.integrations.optax.monitor had Argument(name='reduce', position=None, required=False"
    )
    mended = chains, reduce
    assert [each for each in surface.breaks(old, new) if not each.startswith(mended)] == []


def test_every_route_is_still_there_with_its_fields(released_server, server):
    old, new = (
        surface.routes(each.http.get("/openapi.json").json()) for each in (released_server, server)
    )

    assert old.keys() >= {"POST /api/runs/{}/stop 202", "GET /api/runs 200 runs progress done"}
    # CHANGELOG.md says why a run has no cost.
    assert [each for each in surface.breaks(old, new) if " cost" not in each] == []


def test_the_routes_that_openapi_leaves_out_are_still_there(server):
    for path in ("/", "/docs", "/runs/absent"):
        assert server.http.get(path).headers["content-type"].startswith("text/html")
    with connect(f"ws://127.0.0.1:{server.port}/api/runs/absent/live", proxy=None) as feed:
        assert "absence" in json.loads(feed.recv(60))


@pytest.mark.parametrize(
    ("later", "harmless"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (None, False),
    ],
)
def test_only_a_change_that_could_break_a_call_is_reported(later, harmless):
    old = {"f": surface.arguments_of(lambda a, b=1, *, c=2: None)}
    new = {"f": surface.arguments_of(later)} if later else {}

    assert (list(surface.breaks(old, new)) == []) == harmless
