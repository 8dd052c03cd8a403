import jax
import jax.numpy as jnp
import numpy as np
import pytest

import monitor_client as mc
from monitor_client.lifecycle import active
from monitor_server.cli import main

from harness.processes import free_port


def entry(draws=None, warmup=None):
    return {"draws": draws, "warmup": warmup}


def chain(warmup):
    def step(x, i):
        mc.snapshot("state", x, i)
        mc.describe("state", warmup=warmup)
        return x + 1, None

    return lambda x: jax.lax.scan(step, x, jnp.arange(4))[0]


def test_calls_before_and_after_the_rows_add_up_and_the_later_one_wins(record):
    def program():
        mc.describe("state", draws=True, warmup=5)
        mc.snapshot("state", 1.0, 0)
        mc.snapshot("position", 1.0, 0)
        mc.describe("state", warmup=jnp.int32(0))
        mc.describe("position", draws=np.False_)

    assert record(program).attrs["described"] == {"state": entry(True, 0), "position": entry(False)}
    assert record(mc.snapshot, "state", 1.0, 0).attrs["described"] == {}


def test_a_goal_is_for_a_scalar_as_list_runs_names_it(record, caplog):
    def program():
        mc.describe("val/gap", goal="min")
        mc.describe("val", goal="max")
        mc.describe("state", ignore="z")
        mc.snapshot("val", {"gap": 1.0, "other": 2.0}, 0)
        mc.snapshot("state", {"z": 1.0}, 0)

    described = record(program).attrs["described"]

    assert described["val/gap"] == entry() | {"goal": "min"}
    assert described["state"] == entry() | {"ignore": ["z"]}
    assert "describe('val') has a goal that is not used" in caplog.text
    assert "val/gap" not in caplog.text


def test_a_description_reaches_the_server_without_waiting_for_a_row(server):
    with mc.run() as run:
        mc.describe("state", draws=True)

        server.await_run(run.id, described={"state": entry(True)})


@pytest.mark.parametrize(
    "wrap", [jax.jit, pytest.param(lambda f: jax.jit(mc.buffered(f)), marks=pytest.mark.thorough)]
)
def test_compiled_code_says_it_again_in_every_run_and_no_other_code_does(record, wrap):
    short, long = wrap(chain(1)), wrap(chain(3))

    stored = [record(each, 0.0).attrs["described"] for each in (short, long, short)]

    assert stored == [{"state": entry(warmup=steps)} for steps in (1, 3, 1)]
    assert record(jax.jit(lambda x: mc.snapshot("state", x, 0)), 0.0).attrs["described"] == {}


def test_code_that_is_compiled_before_its_run_opens_none(record):
    compiled = jax.jit(chain(2)).lower(0.0).compile()
    assert active.opened() == ()

    assert record(compiled, 0.0).attrs["described"] == {"state": entry(warmup=2)}


def test_it_waits_in_the_spool_and_outlasts_a_resume(server):
    with mc.run(server=f"127.0.0.1:{free_port()}") as run:
        mc.describe("state", draws=True, warmup=5)
        mc.snapshot("state", 1.0, 0)
    assert main(["sync", "--server", server.url]) == 0
    assert server.run(run.id)["described"] == {"state": entry(True, 5)}

    with mc.run(resume=run.id):
        mc.describe("state", warmup=9)

    assert server.run(run.id)["described"] == {"state": entry(True, 9)}


def test_a_name_that_gets_no_rows_is_pointed_out(record, caplog):
    record(lambda: (mc.describe("stat", draws=True), mc.snapshot("state", 1.0, 0)))

    assert "describe('stat') had no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "words"),
    [
        (3, {"draws": True}, TypeError, "name must be a string"),
        ("x", {}, TypeError, "says nothing"),
        ("x", {"goal": "lower"}, ValueError, 'must be "min" or "max"'),
        ("x", {"ignore": [0]}, TypeError, "must list paths"),
        ("x", {"draws": 1000}, TypeError, "not how many"),
        ("x", {"warmup": 0.5}, TypeError, "the float 0.5, but must be an integer"),
        ("x", {"warmup": True}, TypeError, "must be an integer"),
        ("x", {"warmup": np.arange(2)}, TypeError, "must be an integer"),
        ("x", {"warmup": -1}, ValueError, "first step after the warm-up"),
        ("x", {"warmup": 2**63}, ValueError, "below 2"),
    ],
)
def test_a_bad_argument_is_named_and_opens_no_run(name, arguments, kind, words):
    with pytest.raises(kind, match=words):
        mc.describe(name, **arguments)

    assert active.opened() == ()


def test_a_traced_argument_is_refused():
    with pytest.raises(TypeError, match=r"warmup is traced.*static_argnames"):
        jax.jit(lambda n: mc.describe("x", warmup=n))(3)


def test_it_does_nothing_when_disabled(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")

    mc.describe("x", draws=True)

    assert active.opened() == ()
