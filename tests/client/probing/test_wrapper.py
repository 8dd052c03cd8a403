"""How ``probe`` is called, and which rows that gives."""

import linecache
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback

import monitor_client as mc

from harness.stored import assert_same_bits

rng = np.random.default_rng(0)
X = rng.normal(size=(16, 4)).astype("f4")
ADAM = optax.adam(0.01)


def start(seed=0):
    first, second = jax.random.split(jax.random.key(seed))
    params = [jax.random.normal(first, (4, 8)), jax.random.normal(second, (8, 1))]
    return params, ADAM.init(params)


def loss(params, x):
    return jnp.mean((jax.nn.relu(x @ params[0]) @ params[1] - 1) ** 2)


def adam(carry, x):
    params, state = carry
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, state = ADAM.update(grads, state)
    return (optax.apply_updates(params, updates), state), value


def sgd(params, x, rate=0.01):
    return jax.tree.map(lambda w, g: w - rate * g, params, jax.grad(loss)(params, x))


def loop(step, carry, calls=7):
    for _ in range(calls):
        carry, _ = step(carry, X)
    return carry


def recorded(work):
    with mc.run() as run:
        result = work()
    return mc.open_run(run.url), result


def warned(caplog):
    return [each.message for each in caplog.records if each.name == "jax_monitor"]


pytestmark = pytest.mark.usefixtures("server")
thorough = lambda *values: pytest.param(*values, marks=pytest.mark.thorough)


@pytest.fixture(scope="module")
def plain():
    """The weights after 7 calls, and the first layer's ``weight_rms`` before calls 0, 3 and 6."""
    step = jax.jit(adam)
    sizes = [np.sqrt(np.mean(loop(step, start(), n)[0][0] ** 2)) for n in (0, 3, 6)]
    return loop(step, start()), sizes


def assert_sizes(layers, plain, chain=0):
    sizes = layers["weight_rms"].sel(layer="carry/0/0", chain=chain)
    assert sizes["step"].values.tolist() == [0, 3, 6]
    np.testing.assert_allclose(sizes, plain[1], rtol=1e-5)


def test_a_donating_step_keeps_every_bit(plain, caplog):
    step = mc.probe(jax.jit(adam, donate_argnums=0), every=3, keep=["0/1"])
    run, result = recorded(lambda: loop(step, start()))
    jax.tree.map(assert_same_bits, result, plain[0])
    layers = run["layers"]
    assert layers["layer"].values.tolist() == ["carry/0/0", "carry/0/1"]
    assert_sizes(layers, plain)
    assert run["layers.outputs"]["carry.0.1"].shape == (1, 3, 16, 1)
    assert not warned(caplog)
    assert (
        step.lower(start(), X).as_text()
        == jax.jit(adam, donate_argnums=0).lower(start(), X).as_text()
    )


def test_each_run_counts_from_where_the_optimiser_is():
    step = mc.probe(jax.jit(adam), every=3)
    _, carry = recorded(lambda: loop(step, start(), 4))
    assert recorded(lambda: loop(step, carry))[0]["layers"]["step"].values.tolist() == [4, 7, 10]
    assert recorded(lambda: loop(step, start()))[0]["layers"]["step"].values.tolist() == [0, 3, 6]


def test_a_loop_that_is_run_again_replaces_its_rows(plain):
    def logged(carry, x):
        mc.log({"mean": x.mean()}, carry[1][0].count)
        return adam(carry, x)

    step = mc.probe(jax.jit(logged), every=3)
    run, _ = recorded(lambda: [loop(step, start(1), 9), loop(step, start())])
    assert_sizes(run["layers"], plain)


def test_an_argument_that_counts_within_an_epoch_replaces_none():
    step = mc.probe(jax.jit(lambda params, i: sgd(params, X)), every=2)
    run, _ = recorded(lambda: [step(start()[0], i) for i in (0, 1, 2, 0, 1, 2)])
    assert run["layers"]["step"].values.tolist() == [0, 2, 4]


def test_nor_does_an_epoch_that_the_step_records_under():
    def logged(params, epoch):
        mc.log({"size": params[0].sum()}, epoch)
        return sgd(params, X)

    step = mc.probe(jax.jit(logged), every=2)
    run, _ = recorded(lambda: [step(start()[0], epoch) for epoch in (0, 0, 0, 1, 1, 1)])
    assert run["layers"]["step"].values.tolist() == [0, 2, 4]


def scanned(step, carry):
    return lax.scan(lambda carry, _: step(carry, X), carry, length=7)[0]


@pytest.mark.parametrize("drive", [loop, scanned])
def test_a_count_of_failed_steps_is_not_taken_for_the_step(drive):
    optimizer, params = optax.apply_if_finite(ADAM, 3), start()[0]

    def guarded(carry, x):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], x), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    step = mc.probe(jax.jit(guarded), every=3)
    run, _ = recorded(lambda: drive(step, (params, optimizer.init(params))))
    assert run["layers"]["step"].values.tolist() == [0, 3, 6]


@pytest.mark.parametrize("around", [jax.jit, thorough(lambda f: jax.jit(mc.buffered(f)))])
def test_inside_a_scan(around, plain, caplog):
    train = around(lambda carry: scanned(mc.probe(adam, every=3), carry))
    for _ in range(2):
        run, result = recorded(lambda: train(start()))
        assert_sizes(run["layers"], plain)
    jax.tree.map(assert_same_bits, result, jax.jit(lambda carry: scanned(adam, carry))(start()))
    assert not warned(caplog)


@pytest.mark.parametrize(
    ("step", "steps", "warnings"),
    [
        (lambda params, i: (sgd(params, X), None), [12, 15], 0),
        (lambda params, label: (sgd(params, X), None), [0, 3, 6], 1),
    ],
)
def test_a_scan_whose_step_keeps_no_count(step, steps, warnings, caplog):
    run, _ = recorded(lambda: lax.scan(mc.probe(step, every=3), start()[0], jnp.arange(10, 17)))
    assert (run["layers"]["step"].values.tolist(), len(warned(caplog))) == (steps, warnings)


def test_a_step_that_is_compiled_ahead_of_time_is_probed_and_buffered(plain):
    step = mc.probe(jax.jit(lambda carry, x: adam(carry, mc.snapshot("x", x))), every=3)
    lowered = step.lower(start(), X)
    assert "callback" not in lowered.as_text()
    run, _ = recorded(lambda: loop(lowered.compile(), start()))
    assert_sizes(run["layers"], plain)
    assert run["x"].sizes["step"] == 7


@pytest.mark.parametrize("drive", [scanned, thorough(loop)])
def test_seeds_under_vmap_are_chains(drive, plain):
    step = mc.probe(jax.jit(adam), every=3)
    carries = jax.vmap(start)(jnp.array([5, 0]))
    run, _ = recorded(lambda: jax.vmap(lambda carry: drive(step, carry))(carries))
    assert_sizes(run["layers"], plain, chain=1)


def test_in_a_scan_the_other_steps_copy_no_more_weights():
    def copies(step):
        text = jax.jit(lambda carry: scanned(step, carry)).lower(start()).compile().as_text()
        (body,) = re.findall(r" while\(.*body=%([\w.-]+)", text)
        code = re.search(rf"^%{re.escape(body)} .*?^}}", text, re.MULTILINE | re.DOTALL)[0]
        return len(re.findall(r"f32\[4,8\]\S* copy\(", code))

    assert copies(mc.probe(adam)) <= copies(adam)


def test_under_vmap_the_other_steps_measure_nothing():
    code = jax.make_jaxpr(jax.vmap(mc.probe(adam), (0, None)))(jax.vmap(start)(jnp.arange(2)), X)
    assert "cond" in [eqn.primitive.name for eqn in code.eqns]


def test_what_the_step_records_or_prints_happens_once(capsys):
    @jax.jit
    def step(params, i):
        jax.debug.print("step {}", i)
        mc.snapshot("counted", i)
        return sgd(mc.snapshot("params", params, i + 10), X)

    def train(params):
        probed = mc.probe(step, every=2)
        for i in range(4):
            params = probed(params, i)

    run, _ = recorded(lambda: train(start()[0]))
    assert run["counted"]["step"].values.tolist() == [0, 1, 2, 3]
    assert run["layers"]["step"].values.tolist() == [10, 12]
    assert capsys.readouterr().out.count("step") == 4


def test_a_step_with_optaxs_monitor_keeps_the_row_of_its_first_nan():
    optimizer = mc.integrations.optax.monitor(ADAM, every=100)

    @jax.jit
    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state, mc.should_stop()

    def train(params, probed):
        state = optimizer.init(params)
        for x in (X, X, X * np.nan, X):
            params, state, _ = probed(params, state, x)

    run, _ = recorded(lambda: train(start()[0], mc.probe(step, every=1)))
    assert run["grads"]["step"].values.tolist() == [0, 2]
    assert np.isnan(run["layers"]["grad_rms"][0, :, 1]).values.tolist() == [0, 0, 1, 1]


def test_python_numbers_are_followed_whether_static_or_not():
    step = jax.jit(lambda p, rate, n: sgd(p, X[:n], rate), static_argnums=2)
    step, params = mc.probe(step, every=1), start()[0]
    given = [(0.01, 16), (0.02, 16), (0.04, 16), (0.01, 3)]
    run, results = recorded(lambda: [step(params, *each) for each in given])
    wanted = [np.linalg.norm(new[0] - params[0]) / np.linalg.norm(params[0]) for new in results]
    np.testing.assert_allclose(run["layers"]["update_ratio"][0, :, 0], wanted, rtol=1e-4)


def test_an_nnx_step_updates_its_model_once():
    def train(wrap):
        model = nnx.Sequential(nnx.Linear(4, 3, rngs=(r := nnx.Rngs(0))), nnx.Dropout(0.5, rngs=r))
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for _ in range(3):
            wrap(model, optimizer)
        return model.layers[0].kernel[...]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))

    run, result = recorded(lambda: train(mc.probe(step, every=2)))
    assert_same_bits(result, train(step))
    assert run["layers"]["layer"].values.tolist() == ["model/layers/0/kernel"]


def test_two_steps_of_a_run_have_a_series_each():
    one, other = (mc.probe(jax.jit(sgd), every=1) for _ in range(2))
    run, _ = recorded(lambda: [step(start()[0], X) for step in (one, other, one)])
    assert [run[name].sizes["step"] for name in ("layers", "layers_2")] == [2, 1]


def test_a_step_keeps_its_series_when_it_is_traced_too(caplog):
    step = mc.probe(jax.jit(adam), every=3)
    run, _ = recorded(lambda: scanned(step, loop(step, start(), 3)))
    assert list(run) == ["layers"]
    assert run["layers"]["step"].values.tolist() == [0, 3, 6, 9]
    assert not warned(caplog)


draws = iter(range(1, 100))


def until_stopped(params, x):
    going = lambda at: (at[0] < 2) & ~mc.should_stop()
    return lax.while_loop(going, lambda at: (at[0] + 1, sgd(at[1], x)), (0, params))[1]


def from_the_host(params, x):
    draw = lambda: np.float32(next(draws))
    return sgd(params, x * io_callback(draw, jax.ShapeDtypeStruct((), np.float32)))


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda params, x: sgd(params, x, float(x[0, 0] + params[0].sum())), "cannot be traced"),
        (jax.jit(lambda params, x: jax.tree.map(jnp.sin, params)), "none of its arguments"),
        (jax.jit(from_the_host), "must not happen twice"),
        (lambda params, x: sgd(params, x * next(draws)), "fetches from an iterator"),
        thorough(jax.jit(until_stopped), "should_stop"),
        thorough(jax.jit(loss), "no gradient"),
        (jax.jit(jax.grad(loss)), "no new weights"),
    ],
)
def test_what_it_cannot_follow_is_named_once(step, said, caplog):
    probed = mc.probe(step, every=1)
    with mc.run():
        results = [probed(start()[0], X) for _ in range(3)]
        assert jax.tree.structure(results[0]) == jax.tree.structure(step(start()[0], X))
    (warning,) = warned(caplog)
    assert said in warning


def test_the_steps_own_error_is_raised():
    with mc.run(), pytest.raises(TypeError, match="dot_general requires"):
        mc.probe(jax.jit(sgd))(start()[0], X.T)


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"keep": True}, {"keep": [1]}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=f"probe.*{next(iter(options))}"):
        mc.probe(sgd, **options)


def test_keras_own_loop_and_a_loop_around_its_step(script, server):
    process = script("""
        import os
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        dead = keras.layers.Dense(8, "relu", bias_initializer=keras.initializers.Constant(-30))
        model = keras.Sequential([keras.Input([4]), dead, keras.layers.Dense(2)])
        model.compile("adam", "mse")
        x, step = np.random.default_rng(0).normal(size=(56, 4)).astype("f4"), model.train_step
        model.train_step = mc.probe(step, every=3)
        model.fit(x, x[:, :2], batch_size=8, verbose=0)
        state = model._get_jax_state(True, True, True, True)
        mc.probe(jax.jit(step))(state, (x, x[:, :2]))
    """)
    process.finish()
    run = mc.open_run(server.store / process.run_id)
    assert "warning" not in process.stderr
    layers = run["layers"].sel(chain=0)
    assert layers["step"].values.tolist() == [0, 3, 6, 7]
    assert layers["dead"].values.tolist() == [[1, 0]] * 4
    assert (layers["grad_rms"] == 0).all()
    first = run.attrs["described"]["layers"]["layers"][0]
    assert first["trained"]
    assert "mc.probe(jax.jit" in linecache.getline(first["file"], first["line"])


def kinds(step, arguments, calls=26, pause=lambda i: 0):
    probed, params = mc.probe(step), start()[0]
    with mc.run() as run:
        for i in range(calls):
            time.sleep(pause(i))
            params = probed(params, *arguments(i))
    return {each.kind: each for each in mc.findings(run.url)}


def noisy(params, key, i):
    return sgd(params, X + jax.random.normal(jax.random.fold_in(key, i), X.shape))


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("step", "arguments", "said"),
    [
        (noisy, lambda i: (KEY, 0), "noisy gets the same key, key, at each call"),
        thorough(noisy, lambda i: (jax.random.PRNGKey(0), 0), "noisy gets the same key, key,"),
        (lambda params: noisy(params, KEY, 0), lambda i: (), "uses one fixed key"),
        (noisy, lambda i: (KEY, i), None),
        thorough(noisy, lambda i: (jax.random.key(i), 0), None),
        thorough(noisy, lambda i: (KEY, i // 16), None),
        thorough(lambda params, key: sgd(params, X), lambda i: (KEY,), None),
        (lambda p: sgd(p, X @ jax.random.normal(KEY, (4, 4))), lambda i: (), None),
        thorough(lambda p, i: noisy(noisy(p, KEY, 0), KEY, i), lambda i: (i,), None),
    ],
    ids=[
        "same",
        "raw",
        "closed over",
        "folded",
        "fresh",
        "accumulating",
        "unused",
        "teacher",
        "one fresh",
    ],
)
def test_the_same_random_numbers_at_each_call(step, arguments, said):
    finding = kinds(jax.jit(step), arguments).get("key_reuse")
    assert finding is None if said is None else said in finding.text
    assert finding is None or "normal(" in linecache.getline(finding.file, finding.line)


def test_a_sound_step_does_not_hide_that_another_of_its_name_reuses_a_key():
    first, second = (mc.probe(jax.jit(noisy)) for _ in range(2))
    params = start()[0]
    with mc.run() as run:
        for i in range(10):
            params = second(first(params, KEY, 0), KEY, i)
    assert "key_reuse" in [each.kind for each in mc.findings(run.url)]


def test_a_slow_input_is_told_from_a_pause_for_validation():
    step = jax.jit(sgd)
    assert "of sgd" in kinds(step, lambda i: (X,), pause=lambda i: 0.05)["input_bound"].text
    assert "input_bound" not in kinds(step, lambda i: (X,), pause=lambda i: 0.05 * (i % 4 == 0))


def test_a_slow_step_is_no_slow_input():
    slow = lambda x: jax.pure_callback(lambda x: time.sleep(0.02) or x, x, x)
    step = jax.jit(lambda params, x: sgd(params, slow(x)))
    assert "input_bound" not in kinds(step, lambda i: (X,), pause=lambda i: 0.005)
