import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding, PartitionSpec

import monitor_client as mc
from monitor_core.protocol import limits
from monitor_core.protocol.records import Cause, Scope

from harness import memory, runs
from harness.cases import thorough
from harness.processes import cli
from harness.stored import assert_same_bits


def sink(x, i):
    """From 5, it is NaN at step 3."""
    return jnp.log(x), None


def loop(step, x=5.0):
    return lax.scan(step, x, jnp.arange(6))[0]


def traced(function, *arguments):
    with mc.run() as run:
        function(*arguments)
        run.flush()
        return mc.findings(run.url), run


def test_the_kept_inputs_give_the_nan_again(server):
    def step(state, key, batch, label):
        noise = jax.random.uniform(key, (), jnp.bfloat16)
        return {"w": jnp.sqrt(state["w"] - noise - batch.sum()), "n": state["n"] + 1}

    examples = {"state": {"w": jnp.ones(2), "n": jnp.int32(7)}, "key": jax.random.key(1)}
    examples["batch"] = np.full(3, 2, jnp.bfloat16)
    compiled = jax.jit(mc.trace_nans(step, "fit"), static_argnames="label")

    (finding,), run = traced(lambda: compiled(**examples, label="text"))

    kept = mc.open_run(run.url)["fit.inputs"].isel(chain=0, step=0)
    key = jax.random.wrap_key_data(kept["key"].values)
    state = {"w": kept["state.w"].values, "n": kept["state.n"].values}
    assert (finding.series, finding.step, int(kept["step"])) == ("fit/inputs", 7, 7)
    assert key == examples["key"]
    assert np.isnan(step(state, key, kept["batch"].values, "text")["w"]).all()


def test_the_replay_records_no_row_and_repeats_no_callback(server, capfd):
    calls = []

    def step(x, i):
        jax.debug.callback(calls.append, i)
        io_callback(calls.append, None, i)
        return mc.snapshot("x", jnp.log(x), i + 100), mc.should_stop()

    (finding,), run = traced(loop, mc.trace_nans(step))

    assert (len(calls), server.run(run.id)["rows"], finding.step) == (12, 7, 103)
    assert capfd.readouterr().err.count("gave NaN") == 1


def test_it_does_not_guess_past_a_callback(server):
    calls = []

    def outside(x):
        calls.append(x)
        return np.float32(np.nan)

    step = lambda x: jax.pure_callback(outside, jax.ShapeDtypeStruct((), "float32"), x) + 1

    (finding,), _ = traced(jax.jit(mc.trace_nans(step)), 1.0)

    assert (len(calls), finding.step, finding.file) == (1, None, __file__)
    assert "depends on pure_callback, which the replay does not run" in finding.text


def test_a_replay_that_stays_finite_says_so(server):
    shifts = iter([-9.0, 1.0])

    (finding,), _ = traced(mc.trace_nans(lambda x: jnp.log(x + next(shifts))), jnp.ones(2))

    assert ("stayed finite" in finding.text, finding.line) == (True, None)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["eager", "eager grad"])
def test_a_step_that_cannot_be_traced_keeps_its_inputs(server, transform):
    step = mc.trace_nans(lambda x: jnp.log(x) if x < 0 else x)

    (finding,), run = traced(transform(step), jnp.float32(-1))

    assert "needs the value of an array" in finding.text
    assert mc.open_run(run.url)["nan.inputs"]["x"].item() == -1


def test_each_chain_is_kept_once_up_to_a_limit_and_again_in_the_next_run(server):
    compiled = jax.jit(jax.vmap(jax.vmap(lambda x: loop(mc.trace_nans(sink), x))))
    starts = jnp.array([[5, 1e30, 5], [5, 5, 5]])

    for _ in range(2):
        (finding,), run = traced(lambda: (compiled(starts), compiled(starts)))

        kept = mc.open_run(run.url, raw=True)["nan.inputs"]
        assert (finding.chain, finding.step) == (0, 3)
        assert kept["chain"].values.tolist() == [0, 2, 3, 4, 5][: limits.CAUSES_OF_A_STEP]


def test_a_cell_that_is_run_again_is_traced_again_and_at_last_is_well(server):
    def cell(f):
        step = mc.trace_nans(lambda x, i: (mc.snapshot("x", f(x), i), None))
        loop(step)
        run.flush()
        return [each.text.partition(" gave")[0] for each in mc.findings(run.url)]

    with mc.run() as run:
        found = [cell(jnp.log), cell(lambda x: jnp.sqrt(x - 2)), cell(jnp.sin)]

    text = "In the forward pass at step {} of chain 0, {}"
    assert found == [[text.format(3, "log")], [text.format(1, "sqrt")], []]


def test_a_step_that_is_wrapped_anew_for_each_call_is_kept_once(server):
    (finding,), run = traced(by_hand, lambda x, i: mc.trace_nans(lambda x: sink(x, i))(x), 5.0)

    assert (finding.step, server.run(run.id)["rows"]) == (3, 1)


def sharded(step):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.full(4, 5.0), NamedSharding(mesh, PartitionSpec("x")))
    return jax.jit(lambda x: loop(step, x))(x)


def explicit(step):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        return jax.jit(lambda x: loop(step, x))(
            jax.device_put(jnp.full(4, 5.0), PartitionSpec("x"))
        )


def shard_mapped(step):
    mesh, each = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), PartitionSpec("x")
    mapped = jax.shard_map(lambda x: loop(step, x), mesh=mesh, in_specs=each, out_specs=each)
    return jax.jit(mapped)(jnp.full(4, 5.0))


def with_x64(step):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(lambda: loop(step))())


def by_hand(step, x):
    for i in range(6):
        x, _ = step(x, i)
    return x


def without_jit(step):
    with jax.disable_jit():
        return loop(step)


PLACES = {
    "grad": lambda step: jax.grad(lambda x: loop(step, x))(5.0),
    "buffered": lambda step: mc.buffered(loop)(
        lambda x, i: step(mc.snapshot("i", i, i) * 0 + x, i)
    ),
    "sharded": sharded,
    "jvp": lambda step: jax.jvp(lambda x: loop(step, x), (5.0,), (1.0,)),
    "checkpoint": lambda step: jax.grad(lambda x: loop(jax.checkpoint(step), x))(5.0),
    "fori_loop": lambda step: jax.jit(
        lambda n: lax.fori_loop(0, n, lambda i, x: step(x, i)[0], 5.0)
    )(6),
    "cond": lambda step: loop(lambda x, i: lax.cond(i < 9, step, lambda x, i: (x, None), x, i)),
    "explicit": explicit,
    "shard_map": shard_mapped,
    "x64": with_x64,
    "eager": lambda step: by_hand(step, jnp.float32(5)),
    "disable_jit": without_jit,
}


@pytest.mark.parametrize(
    "place", [pytest.param(n, marks=() if at < 3 else thorough) for at, n in enumerate(PLACES)]
)
def test_it_works_wherever_snapshot_does(server, place):
    with mc.run() as run:
        result = PLACES[place](mc.trace_nans(sink))

    (finding,) = mc.findings(run.url)
    assert (finding.step, finding.line) == (3, sink.__code__.co_firstlineno + 2), finding
    with mc.run():
        np.testing.assert_array_equal(result, PLACES[place](sink))


def test_an_nnx_object_that_the_step_returns_is_the_one_that_it_was_given(server):
    def step(model, x):
        model.bias[...] += x
        return model, model(x)

    def train(wrap):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return nnx.scan(wrap(step))(model, jnp.ones((3, 2)))[1], model.bias[...]

    found, _ = traced(
        lambda: jax.tree.map(
            np.testing.assert_array_equal, train(mc.trace_nans), train(lambda f: f)
        )
    )

    assert found == []


def test_the_line_is_printed_and_saved_with_no_server_and_no_close(script, nowhere, server, spool):
    code = """
        step = mc.trace_nans(lambda x, i: (jnp.log(x), None))
        jax.lax.scan(step, 5.0, jnp.arange(6))
    """
    process = script(code, url=nowhere).finish()

    cli("sync", spool=spool, url=server.url).check_returncode()

    (finding,) = mc.findings(server.store / process.run_id)
    assert process.stderr.count(f"{finding.file}:{finding.line}: step = mc.trace_nans(") == 1


def test_training_keeps_every_bit(record):
    x, optimiser = jax.random.normal(jax.random.key(0), (64, 32)), optax.adam(0.013)
    loss = lambda w: jnp.mean(jnp.tanh(x @ w[0] + w[1]) ** 2) + 0.013 * jnp.sum(w[0] ** 2)

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimiser.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    start = x[:32], x[0]
    train = lambda step: lax.scan(step, (start, optimiser.init(start)), length=30)

    jax.tree.map(assert_same_bits, record(train, mc.trace_nans(step)).result, train(step))


@pytest.mark.parametrize("transform", [lambda step: step, jax.vmap])
def test_a_step_may_return_one_large_array_and_nothing_else(record, transform):
    x, step = jax.random.normal(jax.random.key(0), (200, 200)), lambda x: x - 0.1 * jnp.tanh(x)

    wrapped = record(jax.jit(transform(mc.trace_nans(step))), x).result

    assert_same_bits(wrapped, jax.jit(transform(step))(x))


def test_a_change_in_place_is_refused_rather_than_lost():
    def step(state):
        state["x"] += 1

    with pytest.raises(TypeError, match="return the new value"):
        jax.jit(lambda x: mc.trace_nans(step)({"x": x}))(1.0)


def test_a_bad_argument_is_explained():
    with pytest.raises(TypeError, match=r"trace_nans\(step\)\(x\)"):
        mc.trace_nans(jnp.ones(2))
    with pytest.raises((TypeError, ValueError), match="name"):
        mc.trace_nans(sink, 3)


BAD = 13


def train(optimiser, first=0, every=1, around=False, fault=jnp.sqrt, ahead=False):
    """The loss is recorded from Python. With a root it stays finite, but its gradient does not."""

    def step(w, state, x, epoch):
        value, grad = jax.value_and_grad(lambda w: fault((x * w**2).sum()))(w)
        updates, state = optimiser.update(grad, state)
        return w + updates, state, value

    step = mc.trace_nans(jax.jit(step)) if around else jax.jit(mc.trace_nans(step))
    w, losses = jnp.ones(2), []
    state = optimiser.init(w)
    for i in range(20):
        w, state, value = step(w, state, jnp.float32(i != BAD), i // 10)
        losses.append(value)
        if not ahead:
            mc.snapshot("loss", value, first + i, every=every)
    for i, value in enumerate(losses * ahead):
        mc.snapshot("loss", value, first + i)


ADAM = optax.adam(0.01)
COUNTS = {
    "MultiSteps": (lambda: train(optax.MultiSteps(ADAM, 4)), BAD),
    "an epoch": (lambda: train(optax.sgd(0.01), fault=jnp.log), BAD),
    "a checkpoint": (lambda: train(ADAM, 1000), 1000 + BAD),
    "calls after a checkpoint": (lambda: train(optax.sgd(0.01), 1000, around=True), 1000 + BAD),
    "recorded afterwards": (lambda: train(ADAM, 1, fault=jnp.log, ahead=True), 1 + BAD),
    "thinned": (lambda: train(ADAM, every=5), BAD),
    "thinned, after a checkpoint": (lambda: train(ADAM, 1, every=5), None),
    "thinned, with MultiSteps": (lambda: train(optax.MultiSteps(ADAM, 4), every=5), None),
}


@pytest.mark.parametrize(
    "count", [pytest.param(n, marks=() if at % 2 == 0 else thorough) for at, n in enumerate(COUNTS)]
)
def test_the_step_is_that_of_the_runs_own_series_or_none(server, capfd, count):
    program, step = COUNTS[count]

    (finding,), run = traced(program)

    assert (finding.series, finding.step) == ("nan/inputs", step)
    assert ("in chain 0" if step is None else f"at step {step:,} of chain 0") in finding.text
    assert "pass at step" not in capfd.readouterr().err
    assert mc.findings(server.store / run.id) == [finding]


@pytest.mark.parametrize("leaf", [None, ""], ids=["the outcome", "the alarm"])
def test_muting_its_finding_does_not_bring_the_nan_back_under_another_name(leaf):
    cause = Cause(series="nan/inputs", chain=0, step=2, time=4e9)
    loss = runs.rows(range(6), np.array([3, 2, 1, np.nan, np.nan, np.nan]), "loss")
    muted = {Scope(kind="non_finite", series="nan/inputs", leaf=leaf)}

    assert memory.findings(loss, causes=[cause])["non_finite"].series == "nan/inputs"
    assert memory.findings(loss, causes=[cause], muted=muted) == {}


@pytest.mark.parametrize("way", ["inside", "around", "closed over"])
def test_a_step_too_large_to_keep_names_the_leaves_that_turned(server, monkeypatch, way):
    monkeypatch.setattr(limits, "ROW_BYTES", 2 * limits.MIB)
    large = lambda: {"fine": jnp.ones(400_000), "sinking": jnp.full(400_000, 5.0)}

    def step(params, i):
        return {"fine": params["fine"] * 2, "sinking": jnp.log(params["sinking"])}

    def fit():
        jit, params = lambda f: jax.jit(f, donate_argnums=0), large()
        wrapped = {
            "inside": jit(mc.trace_nans(step)),
            "around": mc.trace_nans(jit(step)),
            "closed over": jit(lambda params, i: mc.trace_nans(lambda i: step(params, i))(i)),
        }[way]
        for i in range(6):
            params = wrapped(params, i)

    (finding,), run = traced(fit)

    assert (finding.kind, finding.step, finding.line) == ("non_finite", 3, None)
    assert "of chain 0: result['sinking']. There is no line" in finding.text
    assert list(mc.open_run(run.url)["nan.inputs"].data_vars) == ["i"]


def test_even_if_none_of_its_inputs_is_small(server, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 2 * limits.MIB)

    (finding,), _ = traced(jax.jit(mc.trace_nans(jnp.log)), -jnp.ones(800_000))

    assert ": result. There is no line" in finding.text
