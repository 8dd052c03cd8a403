"""What a run keeps unasked, from the user's loop to ``open_run`` and the findings."""

import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import monitor_client as mc
from monitor_client import compilations
from monitor_client.recording import system
from monitor_core.store.record import RunRecord, decode_group

from harness.processes import until

pytestmark = pytest.mark.usefixtures("server")


def found(run):
    return {each.kind: each for each in mc.findings(run.url)}


def test_it_is_kept_out_of_sight(server):
    @jax.jit
    def halve(x):
        return x / 2

    with mc.run() as run:
        for step in range(5):
            mc.snapshot("x", halve(np.float32(step)), step)
    assert list(mc.open_run(run.url).children) == ["x"]
    assert "halve" not in str(mc.open_run(run.url).attrs)
    tree = mc.open_run(run.url, system=True)
    assert tree["system.compilations"]["function"].values.tolist() == ["halve"]
    assert tree["system.compilations"]["seconds"].item() > 0
    assert tree["system.memory"]["host_bytes"][-1] > 10**7
    assert list(dict(server.run(run.id)["system"])) == [
        "step time",
        "host memory",
        "compiling halve",
    ]
    times, pace = tree["x"]["wall_time"].values[0], tree["system.step_time"]
    assert pace["step"][-1] == 4
    if pace["seconds"].size == 1:
        assert pace["seconds"].item() == pytest.approx((times[-1] - times[0]) / 4, rel=1e-2)


def test_a_run_that_opens_itself_has_the_compilation_of_its_loop(script, server):

    (process := script("jax.jit(lambda x: mc.snapshot('x', x, 0))(1.0)")).finish()
    folder = server.store / process.run_id
    assert "<lambda>" in mc.open_run(folder, system=True)["system.compilations"]["function"]


def test_a_program_without_flax_is_told_which_argument_changed(script, server):
    process = script("""
        step = mc.buffered(jax.jit(lambda x: mc.snapshot("x", x.sum())))
        step(np.ones(2, "f4")), step(np.ones(2, "i4"))
    """)
    process.finish()
    kept = mc.open_run(server.store / process.run_id, system=True)["system.compilations"]
    assert kept["changed"].values.tolist() == ["", "x went from float32[2] to int32[2]"]


def update(x, i, epoch):
    return mc.snapshot("x", x.sum() * epoch, i)


@pytest.mark.parametrize(
    ("wrap", "length", "epoch", "said"),
    [
        (lambda step: step, lambda i: 3, lambda i: i, "Call jax.jit once"),
        (mc.buffered, lambda i: 3, lambda i: i, "time, epoch went from 10 to 11. Pass"),
        (
            mc.probe,
            lambda i: i + 1,
            lambda i: 0,
            "time, x went from float32[11] to float32[12]. Pad",
        ),
    ],
    ids=["bare", "static", "shape"],
)
def test_a_step_that_is_compiled_at_every_call(wrap, length, epoch, said):
    step = wrap(jax.jit(partial(update), static_argnums=2))
    with mc.run() as run:
        for i in range(12):
            step(np.ones(length(i), "f4"), i, epoch(i))
    finding = found(run)["recompiles"]
    assert finding.text.startswith("update was compiled 1")
    assert said in f"{finding.text} {finding.advice}"
    assert finding.severity == "warning"


def test_buckets_and_eager_operations_are_no_recompiles():
    step = mc.buffered(jax.jit(partial(update), static_argnums=2))
    with mc.run() as run:
        for i in range(200):
            step(np.ones(1 + i % 11, "f4"), i, 1)
            jnp.tanh(np.ones(i // 16, "f4"))
    assert "recompiles" not in found(run)
    functions = mc.open_run(run.url, system=True)["system.compilations"]["function"].values
    assert (functions == "update").sum() == 11


def test_the_server_hears_of_a_long_compilation(server, monkeypatch):
    monkeypatch.setattr(system, "_LONG_COMPILATION_SECONDS", 0.0)

    def compiling():
        run.flush()
        record = RunRecord.of(decode_group((server.store / run.id / "zarr.json").read_bytes()))
        return record.commit.system and record.commit.system.loop.compiling

    def slow(x):
        done.wait()
        return x

    done, thread = threading.Event(), threading.Thread(target=jax.jit(slow), args=[1.0])
    with mc.run() as run:
        thread.start()
        try:
            until(lambda: compiling() == "slow")
        finally:
            done.set()
            thread.join()
        assert compiling() is compilations.under_way(0) is None
