import collections
import pickle
import re
from contextlib import nullcontext
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import monitor_client as mc
from monitor_client.integrations.optax import MonitoredState, monitor
from monitor_core.protocol import limits

from harness.cases import combinations, costly, thorough
from harness.platforms import as_on_an_accelerator
from harness.stored import assert_same_bits

X = jax.random.normal(jax.random.key(0), (16, 4))
PARAMS = {"w": jax.random.normal(jax.random.key(1), (4, 16)), "b": jnp.linspace(-1, 1, 16)}


def loss(params):
    """Its gradient ends in operations that XLA fuses with the optimiser's."""
    decay = sum(jnp.sum(x**2) for x in params.values())
    return jnp.mean(jnp.tanh(X @ params["w"] + params["b"]) ** 2) + 0.013 * decay


def train(optimizer, steps=30, params=PARAMS):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = optax.with_extra_args_support(optimizer).update(
            grads, state, params, **extra
        )
        return (optax.apply_updates(params, updates), state), params

    (params, _), history = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)
    return params, history


@pytest.mark.parametrize("every", [pytest.param(1, marks=thorough), 10])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.013),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.013)),
        optax.MultiSteps(optax.sgd(0.013, 0.9), 3),
        optax.lbfgs(),
    ],
    ids=["adam", "chain", "MultiSteps", "lbfgs"],
)
@costly
def test_training_is_unchanged_and_every_nth_step_is_stored(record, optimizer, every):
    expected = train(optimizer)

    run = record(train, monitor(optimizer, every=every))

    jax.tree.map(assert_same_bits, run.result, expected)
    history = expected[1]
    for name in ("params", "grads", "updates"):
        assert run[name].step.tolist() == list(range(0, 30, every))
    assert_same_bits(run["params"].leaves["w"], history["w"][::every])
    grads = jax.vmap(jax.grad(loss))(history)["b"][::every]
    np.testing.assert_allclose(run["grads"].leaves["b"], grads, atol=1e-6)
    steps = np.diff(history["b"], axis=0)[::every]
    np.testing.assert_allclose(run["updates"].leaves["b"][: len(steps)], steps, atol=1e-6)


def test_inside_a_chain_it_sees_what_passes_through(record):
    inner = monitor(optax.sgd(1.0), every=10, record="grads", name="clipped")

    run = record(train, optax.chain(optax.clip(1e-3), inner))

    assert run.names == ["clipped/grads"]
    assert np.abs(run["clipped/grads"].leaves["w"]).max() == np.float32(1e-3)


@costly
def test_each_training_is_an_attempt_and_an_ensemble_has_chains(record):
    optimizer = monitor(optax.sgd(0.1), every=10, record=["params"])
    ensemble = jax.tree.map(lambda x: jnp.stack([x, -x]), PARAMS)
    fit = jax.jit(jax.vmap(lambda params: train(optimizer, params=params)))
    in_turn = mc.buffered(lambda: jax.lax.map(lambda p: train(optimizer, params=p), ensemble))

    rows = record(lambda: [fit(ensemble), fit(ensemble), in_turn()])["params"]

    assert np.bincount(rows.attempt).tolist() == [6, 6, 3, 3]
    assert rows.chain.tolist() == [0, 1] * 6 + [0] * 6


@pytest.mark.parametrize("where", [nullcontext, as_on_an_accelerator])
def test_reduce_keeps_norms_and_histograms(record, where):
    wild = jnp.array([-3e38, 1.0, 3e38, np.nan, np.inf])
    grads = {"w": PARAMS["w"], "huge": jnp.full(4, 1e30), "wild": wild, "empty": jnp.zeros(0)}
    grads["tiny"] = jnp.full(4, 1e-30)
    optimizer = monitor(optax.sgd(0.1), every=2, record=["grads"], reduce=True)

    def steps():
        state = optimizer.init(grads)
        for _ in range(3):
            _, state = jax.jit(optimizer.update)(grads, state)

    with where():
        rows = record(steps)["grads"]

    leaves = {path: values[-1] for path, values in rows.leaves.items()}
    assert rows.step.tolist() == [0, 2]
    assert leaves["w/norm"] == pytest.approx(np.linalg.norm(PARAMS["w"]))
    assert leaves["w/histogram"].tolist() == np.histogram(PARAMS["w"], 64)[0].tolist()
    assert leaves["huge/norm"] == pytest.approx(2e30)
    assert leaves["tiny/norm"] == pytest.approx(2e-30, abs=0)
    assert (leaves["wild/min"], leaves["wild/max"]) == (wild[0], wild[2])
    assert np.flatnonzero(leaves["wild/histogram"]).tolist() == [0, 32, 63]
    assert (leaves["wild/nonfinite"], np.isnan(leaves["wild/norm"])) == (2, True)


def one_update(optimizer, grads):
    return jax.jit(lambda grads: optimizer.update(grads, optimizer.init(grads), grads)[0])(grads)


LARGE = np.random.default_rng(0).normal(size=(600, 512)).astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "reduce", "path"),
    [(512, None, "w"), (513, None, "w/histogram"), (513, False, "w"), (1, True, "w/histogram")],
)
def test_a_model_of_over_a_mebibyte_is_summarised_by_default(record, rows, reduce, path):
    run = record(one_update, monitor(optax.sgd(0.1), reduce=reduce), {"w": LARGE[:rows]})

    assert [next(iter(run[name].leaves)) for name in ("params", "grads", "updates")] == [path] * 3


@pytest.mark.parametrize("where", [nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_so_is_a_sharded_one(record, axes, where):
    values, mesh = LARGE[:64].copy(), jax.make_mesh((4,), ("x",), (axes,))
    values[-1, -1] = np.inf
    placed = jax.device_put(values, jax.NamedSharding(mesh, jax.P("x")))

    with where():
        leaves = record(one_update, monitor(optax.sgd(0.1)), placed)["grads"].leaves

    finite, (histogram,) = values.ravel()[:-1], leaves["histogram"]
    assert (leaves["min"], leaves["max"], leaves["nonfinite"]) == (min(finite), max(finite), 1)
    assert (histogram.sum(), leaves["norm"]) == (len(finite), np.inf)
    error = np.abs(np.cumsum(histogram - np.histogram(finite, 64)[0])).max()
    assert error <= (2 if where is nullcontext else 0.02 * len(finite))  # there it is of a sample


def test_on_a_cpu_an_ensemble_is_summarised_only_in_a_branch():
    update = partial(one_update, monitor(optax.sgd(0.1), reduce=True))

    program = jax.jit(jax.vmap(update)).lower(jnp.ones((2, 9))).compile().as_text()

    scopes = re.findall(r'in_a_branch([^"]*)/scatter-add', program)
    assert {"/cond/" in scope for scope in scopes} == {True}


def test_a_tree_with_too_many_leaves_for_their_summaries_keeps_their_norms(record, monkeypatch):
    monkeypatch.setattr(limits, "LEAVES", 9)

    run = record(one_update, monitor(optax.sgd(0.1), reduce=True), PARAMS)

    assert list(run["grads"].leaves) == ["b/norm", "w/norm"]


@costly
def test_reduce_leaves_training_unchanged(record):
    run = record(train, monitor(optax.adam(0.013), every=10, reduce=True))

    jax.tree.map(assert_same_bits, run.result, train(optax.adam(0.013)))


def test_the_state_offers_the_wrapped_one_s_fields():
    multi, lbfgs = optax.MultiSteps(optax.sgd(0.1), 2), monitor(optax.lbfgs())

    assert not multi.has_updated(monitor(multi).init(PARAMS))
    assert optax.tree.get(lbfgs.init(PARAMS), "count") == 0


def test_it_is_called_and_read_as_the_plain_optimiser_is(record):
    def use(wrap):
        injected = wrap(optax.inject_hyperparams(optax.sgd)(0.1))
        state = injected.init(params=PARAMS)
        state = state._replace(hyperparams={**state.hyperparams, "learning_rate": jnp.float32(2)})
        updates, state = injected.update(updates=PARAMS, state=state, params=PARAMS)
        adam = wrap(optax.adam(0.1))
        moments = adam.update(PARAMS, adam.init(PARAMS), PARAMS)[1][0].mu
        multi = wrap(optax.MultiSteps(optax.sgd(0.1), 2))
        accumulated, done = multi.init(PARAMS), []
        for _ in range(2):
            _, accumulated = multi.gradient_transformation().update(PARAMS, accumulated, PARAMS)
            done.append(multi.has_updated(accumulated))
        assert not hasattr(adam, "has_updated")
        return updates, state.count, moments, done, multi.inner_opt.init(PARAMS)

    run = record(use, monitor)

    jax.tree.map(assert_same_bits, run.result, use(lambda optimizer: optimizer))
    assert run["grads"].step.tolist() == [0, 0, 0]


def test_a_checkpoint_has_the_form_that_it_had_in_the_first_release():
    released = collections.namedtuple("MonitoredState", "monitored_steps inner_state")
    state = monitor(optax.adam(0.1)).init(PARAMS)
    old = released(jnp.int32(7), jax.tree.map(lambda x: x + 1, state.inner_state))

    loaded = serialization.from_bytes(state, serialization.to_bytes(old))
    steps, inner = pickle.loads(pickle.dumps(loaded))

    jax.tree.map(assert_same_bits, (steps, inner), tuple(old))
    paths = [[path for path, _ in jax.tree.leaves_with_path(each)] for each in (state, old)]
    assert (type(loaded), paths[0]) == (MonitoredState, paths[1])


def test_a_flax_nnx_model_is_trained_and_its_leaves_are_named(record):
    def fit(optimizer):
        model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), jnp.tanh)
        trainer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

        @nnx.jit
        def step(model, trainer):
            trainer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

        for _ in range(5):
            step(model, trainer)
        return model.layers[0].kernel[...]

    run = record(fit, monitor(optax.adam(0.1), every=2))

    assert_same_bits(run.result, fit(optax.adam(0.1)))
    assert run["grads"].step.tolist() == [0, 2, 4]
    assert list(run["params"].leaves) == ["layers/0/bias", "layers/0/kernel"]


def test_an_equinox_model_with_functions_among_its_leaves_is_trained(record):
    def fit(optimizer):
        model = eqx.nn.MLP(4, 1, 3, 1, key=jax.random.key(0))
        state = optimizer.init(eqx.filter(model, eqx.is_array))

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda model: jnp.sum(jax.vmap(model)(X) ** 2))(model)
            updates, state = optimizer.update(grads, state, model)
            return eqx.apply_updates(model, updates), state

        for _ in range(5):
            model, state = step(model, state)
        return model.layers[0].weight

    run = record(fit, monitor(optax.adam(0.1), every=2))

    assert_same_bits(run.result, fit(optax.adam(0.1)))
    assert run["params"].leaves["layers/0/weight"].shape == (3, 3, 4)


def test_a_checkpoint_made_without_the_wrapper_is_restored_as_the_error_says(record, caplog):
    optimizer, saved = monitor(optax.adam(0.1), every=5), optax.adam(0.1).init(PARAMS)
    with pytest.raises(TypeError, match=r"MonitoredState\(jnp.int32\(steps_so_far\), state\)"):
        optimizer.update(PARAMS, saved)

    run = record(optimizer.update, PARAMS, MonitoredState(jnp.int32(500), saved))

    assert run["grads"].step.tolist() == [500]
    assert "given no params" in caplog.text


def test_disabled_traces_nothing_and_keeps_the_state_s_form(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")
    plain, optimizer = optax.adam(0.1), monitor(optax.adam(0.1))
    equations = lambda o: len(jax.make_jaxpr(o.update)(PARAMS, o.init(PARAMS), PARAMS).eqns)

    assert equations(optimizer) == equations(plain)
    assert isinstance(optimizer.init(PARAMS), MonitoredState)


@pytest.mark.parametrize("reduce", [False, pytest.param(True, marks=thorough)])
def test_the_first_step_that_is_not_finite_is_kept_for_each_chain(record, reduce):
    optimizer = monitor(optax.sgd(0.1), every=20, reduce=reduce)

    def run(bad):
        def step(carry, i):
            grads = carry[0] * jnp.where(i == bad, jnp.array([jnp.nan, 1]), 1)
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (jnp.ones(2), optimizer.init(jnp.ones(2))), jnp.arange(30))

    for _ in range(2):
        stored = record(jax.vmap(run), jnp.array([7, 99, 13]))

        for name in ("params", "grads", "updates"):
            steps = [stored[name].step[stored[name].chain == c].tolist() for c in range(3)]
            assert steps == [[0, 7, 20], [0, 20], [0, 13, 20]]


@pytest.mark.parametrize(("way", "reduce"), combinations(["plain", "step", "loop"], [False, True]))
def test_an_accelerator_s_host_keeps_the_first_step_of_each_stretch(record, way, reduce):
    optimizer, params = monitor(optax.sgd(0.1), every=10, reduce=reduce), jnp.ones(2)

    def step(state, failing):
        return optimizer.update(jnp.where(failing, np.nan, params), state, params)[1], None

    def fit(failing):
        if way == "loop":
            return mc.buffered(lambda: jax.lax.scan(step, optimizer.init(params), failing))()
        state, jitted = optimizer.init(params), jax.jit(step)
        for each in failing:
            state, _ = (mc.buffered(jitted) if way == "step" else jitted)(state, each)
        return state

    with as_on_an_accelerator():
        run = record(fit, np.isin(np.arange(25), [3, 4, 9, 10, 11, 17]))

    for rows in (run[name] for name in ("params", "grads", "updates")):
        assert rows.step.tolist() == [0, 3, 9, 10, 17, 20]


def descend(optimizer, bad, rate=1.0):
    """The gradient of a large matrix has one NaN at step ``bad``."""
    w = jnp.ones((80, 64)) + 0 * bad

    def step(carry, i):
        grads = (rate * carry[0]).at[79, 63].mul(jnp.where(i == bad, jnp.nan, 1))
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (carry[0] + updates, state), None

    return jax.lax.scan(step, (w, optimizer.init(w)), jnp.arange(10))[0][0][0]


def shard_mapped(fn):
    mesh, each = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    return jax.jit(jax.shard_map(lambda x: fn(x[0]), mesh=mesh, in_specs=each, out_specs=each))


@pytest.mark.parametrize(
    ("mapping", "reduce", "where"),
    combinations([shard_mapped, jax.pmap], [False, True], [nullcontext, as_on_an_accelerator]),
)
def test_each_device_keeps_its_own_first_step_that_is_not_finite(record, mapping, reduce, where):
    optimizer, bad = optax.sgd(0.1), np.array([99, 7], np.int32)
    monitored = monitor(optimizer, every=20, reduce=reduce)

    with where():
        run = record(mapping(lambda bad: descend(monitored, bad)), bad)

    assert_same_bits(run.result, mapping(lambda bad: descend(optimizer, bad))(bad))
    grads = run["grads"]
    assert [grads.step[grads.chain == chain].tolist() for chain in range(2)] == [[0], [0, 7]]


@pytest.mark.parametrize("every", [1, 2])
def test_devices_may_share_their_parameters_and_not_their_gradients(record, every):
    optimizer, params = monitor(optax.sgd(0.1), every=every, reduce=True), jnp.ones(1)
    update = lambda x: optimizer.update(x * params, optimizer.init(params), params)[0]

    run = record(shard_mapped(update), np.float32([3, 4]))

    assert run["grads"].sorted().leaves["norm"].tolist() == [3, 4]
    assert run["params"].leaves["norm"].tolist() == [1, 1]


def test_a_training_can_be_differentiated(record):
    slope = lambda optimizer: jax.grad(lambda rate: descend(optimizer, 99, rate).sum())(1.0)

    run = record(slope, monitor(optax.sgd(0.1), every=4))

    assert_same_bits(run.result, slope(optax.sgd(0.1)))
    assert run["grads"].step.tolist() == [0, 4, 8]
