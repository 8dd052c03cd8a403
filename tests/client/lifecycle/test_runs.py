import argparse
import dataclasses
import enum
import json
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import monitor_client as mc
from monitor_client.lifecycle import active
from monitor_core.protocol import limits

from harness.processes import cli
from harness.stored import Stored


def test_the_first_row_opens_a_run_named_after_the_script(script, server, spool):
    code = """
        def step(x, i):
            return mc.snapshot("x", jnp.sin(x @ x), i, every=10), None
        jax.lax.scan(step, jnp.ones((300, 300)), jnp.arange(100))  # still running at exit
    """
    client = script(code, "--rate", "0.1", name="my_sampler").finish()

    stored = Stored(server.store / client.run_id)
    assert client.stderr == f"jax-monitor: recording to {server.url}/runs/{client.run_id}\n"
    assert (stored.attrs["name"], stored.attrs["status"]) == ("my_sampler", "finished")
    assert stored["x"].step.tolist() == list(range(0, 100, 10))
    assert stored.attrs["command"][-2:] == ["--rate", "0.1"]
    assert stored.attrs["versions"]["jax"] == jax.__version__
    assert stored.attrs["devices"][0].startswith("cpu:0")
    assert list(spool.iterdir()) == []


def test_opening_a_run_leaves_the_backend_to_be_configured(script):
    code = """
        with mc.run():
            jax.config.update("jax_num_cpu_devices", 3)
            print(len(jax.devices()))
    """
    assert script(code).finish().stdout == "3\n"


def test_an_exception_fails_the_run_and_keeps_its_rows(server):
    with pytest.raises(ZeroDivisionError), mc.run() as run:
        mc.snapshot("x", 1.0, 0) / 0

    stored = Stored(server.store / run.id)
    assert (stored.attrs["status"], stored["x"].value.tolist()) == ("failed", [1])
    assert "ZeroDivisionError" in server.run(run.id)["error"]


@pytest.mark.parametrize("leaves", [1, 40])
def test_after_flush_plain_zarr_reads_exactly_the_rows_so_far(server, leaves):
    with mc.run() as run:
        for i in range(3):
            mc.snapshot("x", [i] * leaves, i)
            run.flush()
            assert Stored(server.store / run.id)["x"].leaves["0"].tolist() == list(range(i + 1))
        assert server.run(run.id)["status"] == "running"
    run.close()
    run.flush()
    assert server.run(run.id)["status"] == "finished"


def test_a_row_goes_to_the_run_that_is_open_when_it_runs(server):
    slow = jax.jit(
        lambda i: mc.snapshot("x", (jnp.full((500, 500), 1.0 * i) @ jnp.eye(500))[0, 0], i)
    )

    with mc.run() as outer:
        slow(0)
        with mc.run() as inner:
            slow(1)
        slow(2)

    assert Stored(server.store / outer.id)["x"].value.tolist() == [0, 2]
    assert Stored(server.store / inner.id)["x"].value.tolist() == [1]


def test_a_sweep_that_closes_no_run_keeps_few_open_and_finishes_the_rest(script, server):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        held = mc.run("held")
        for n in range(15):
            run = mc.run("sweep")
            print(run.id)
            mc.snapshot("x", n, 0)
        held.flush()
    """
    client = script(code).finish()

    runs = [Stored(server.store / id_) for id_ in client.stdout.split()]
    assert [run["x"].value.tolist() for run in runs] == [[n] for n in range(15)]
    assert {run.attrs["status"] for run in runs} == {"finished"}
    assert "warning" not in client.stderr


def test_a_run_that_may_get_rows_again_stays_open_and_many_are_warned_of(
    server, monkeypatch, caplog
):
    monkeypatch.setattr(limits, "QUIET_RUNS", 2)
    outer = mc.run("no variable holds it").id
    inner = [mc.run() for _ in range(3)]
    for n, run in enumerate(reversed(inner)):
        mc.snapshot("x", n, 0)
        run.close()
    mc.snapshot("x", 3, 0)
    active.close_recorder(active.current(), None)

    ids = [outer, *(run.id for run in inner)]
    assert [Stored(server.store / id_)["x"].value.item() for id_ in ids] == [3, 2, 1, 0]
    assert caplog.text.count("3 runs are open") == 1


def test_threads_may_share_a_run_or_have_their_own(server):
    together, own = threading.Barrier(3), {}

    def work(n):
        mc.snapshot("shared", n)
        together.wait()
        with mc.run() as own[n]:
            together.wait()
            for i in range(50):
                mc.snapshot("x", n, i)
            together.wait()

    with mc.run() as shared:
        threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert Stored(server.store / shared.id)["shared"].sorted().step.tolist() == [0, 1, 2]
    for n, run in own.items():
        assert Stored(server.store / run.id)["x"].value.tolist() == [n] * 50


def test_disabled_traces_nothing_and_starts_nothing(script, spool):
    code = """
        import threading
        def f(x, i):
            mc.progress(i, 10)
            return mc.snapshot("x", x, i)
        with mc.run("off") as run:
            print(len(jax.make_jaxpr(f)(1.0, 0).eqns), f(1.0, 0), threading.active_count())
            run.flush()
    """
    client = script(code, disabled=1).finish()

    assert (client.stdout, client.stderr, spool.exists()) == ("0 1.0 1\n", "", False)


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Settings:
    rate: float = np.float32(0.5)
    colour: Colour = Colour.RED


def test_any_config_is_kept_readably_as_strict_json(server):
    loop = []
    loop.append(loop)
    config = argparse.Namespace(
        odd=[float("nan"), -np.inf, 1j, 2**70],
        data=Path("/data/a b"),
        arrays=(jnp.arange(2), np.zeros((100, 100)), jax.random.key(0)),
        nested=Settings(),
        keys={1: "a", "1": "b"},
        code=[jnp.float32, np.dtype("f2"), len, {2, 1}],
        loop=loop,
        broken="\udcff",
    )
    with mc.run(config=config) as run:
        pass

    text = (server.store / run.id / "zarr.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["attributes"]["config"] == {
        "odd": ["NaN", "-Infinity", "1j", str(2**70)],
        "data": "/data/a b",
        "arrays": [[0, 1], "float64[100, 100]", "key<fry>[]"],
        "nested": {"rate": 0.5, "colour": "RED"},
        "keys": {"1": "a", "1'": "b"},
        "code": ["float32", "float16", "len", [1, 2]],
        "loop": ["..."],
        "broken": "\\udcff",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": 3}, "name must be a string"),
        ({"server": 8765}, "server must be an address"),
        ({"server": "host:port"}, "not a server's address"),
        ({"config": {"text": "x" * 2**21}}, "config takes.*limit"),
        ({"resume": "../up"}, "not a run's id"),
        ({"resume": "20200101-000000-0000"}, "has no run with the id"),
    ],
)
def test_a_bad_argument_opens_no_run(arguments, message, spool, server):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.run(**arguments)
    assert not spool.exists()


def attempt(steps, **options):
    with mc.run(**options) as run:
        for step in steps:
            mc.snapshot("x", step, step)
    return run.id


def test_a_resumed_run_keeps_repeated_steps_apart_by_attempt(server):
    run_id = attempt([0, 1, 2], name="long", config={"a": 1})
    assert attempt([1, 2, 3], resume=run_id) == run_id
    attempt([3], resume=run_id)

    stored = Stored(server.store / run_id)
    assert stored["x"].step.tolist() == [0, 1, 2, 1, 2, 3, 3]
    assert stored["x"].attempt.tolist() == [0, 0, 0, 1, 1, 1, 2]
    assert (stored.attrs["name"], stored.attrs["config"]) == ("long", {"a": 1})


def test_resuming_first_sends_what_earlier_attempts_left(server):
    run_id = attempt([0, 1], server="127.0.0.1:1")
    attempt([1, 2], server="127.0.0.1:1", resume=run_id)
    attempt([2], resume=run_id)

    assert Stored(server.store / run_id)["x"].attempt.tolist() == [0, 0, 1, 1, 2]


def test_attempts_keep_their_order_when_their_spools_arrive_out_of_it(server, spool, tmp_path):
    with pytest.raises(KeyError), mc.run("first", server="127.0.0.1:1") as run:
        {}[mc.snapshot("x", 0, 0)]
    elsewhere = spool.rename(tmp_path / "elsewhere")
    attempt([1], server="127.0.0.1:1", resume=run.id)

    for folder in (spool, elsewhere):
        assert cli("sync", folder, url=server.url).returncode == 0

    stored = Stored(server.store / run.id)
    assert stored["x"].sorted().attempt.tolist() == [0, 1]
    assert (stored.attrs["name"], stored.attrs["status"]) == ("first", "finished")
