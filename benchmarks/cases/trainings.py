"""The trainings that the rules were written against. Each takes a second or two."""

import os
from itertools import pairwise

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import monitor_client as mc
from benchmarks.cases import broken, healthy

X, Y = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(Y))
X, Y = (X[ORDER] / 16).astype("f4"), Y[ORDER]
SEEN = 1400
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def mlp(sizes, scale=1.0, bias=0.0, dtype="float32", seed=0):
    luck = np.random.default_rng(seed)
    return {
        f"layer{k:02}": {
            "w": jnp.array(scale * luck.normal(size=(a, b)) / a**0.5, dtype),
            "b": jnp.full(b, bias * (k == len(sizes) - 3), dtype),
        }
        for k, (a, b) in enumerate(pairwise(sizes))
    }


def forward(params, x, activation=jax.nn.relu):
    *hidden, last = params.values()
    for layer in hidden:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ last["w"] + last["b"]


def descent(loss, optimizer, probe):
    @jax.jit
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return mc.probe(step, every=25) if probe else step


def batches(steps, size=32, among=SEEN):
    return np.random.default_rng(1).integers(0, among, (steps, size))


def epochs(count, size, among):
    luck = np.random.default_rng(1)
    orders = (luck.permutation(among) for _ in range(count))
    return [rows for order in orders for rows in np.split(order, range(size, among, size))]


# Classifiers in plain JAX and Optax.


def classify(
    optimizer=None,
    params=None,
    *,
    rows=None,
    activation=jax.nn.relu,
    labels=Y,
    spoil=None,
    probe=False,
    names=("train/loss", "val/loss", None),
    every=(1, 20),
    first=0,
):
    optimizer, params = optimizer or optax.adam(3e-3), params or mlp([64, 32, 32, 10])
    logits = lambda params, x: forward(params, x, activation).astype("float32")
    loss = lambda params, x, y: cross_entropy(logits(params, x), y).mean()
    step, state = descent(loss, optimizer, probe), optimizer.init(params)
    accuracy = lambda params: (logits(params, X[SEEN:]).argmax(1) == Y[SEEN:]).mean()
    validate = jax.jit(lambda params: (loss(params, X[SEEN:], Y[SEEN:]), accuracy(params)))
    for i, own in enumerate(batches(700) if rows is None else rows, first):
        batch = X[own], labels[own]
        params, state, value = step(params, state, *(spoil(i, *batch) if spoil else batch))
        if names[0] and i % every[0] == 0:
            mc.snapshot(names[0], value, i)
        if i % every[1] == 0:
            for name, figure in zip(names[1:], validate(params), strict=True):
                if name:
                    mc.snapshot(name, figure, i)
    return params


def noisy(share):
    luck = np.random.default_rng(2)
    return np.where(luck.random(len(Y)) < share, luck.integers(0, 10, len(Y)), Y)


def reckless(start, stop, rate, usual=3e-3):
    return optax.adam(lambda n: jnp.where((n >= start) & (n < stop), rate, usual))


@healthy
def adam():
    classify(probe=True, names=("loss", "val_loss", "val_accuracy"))


@healthy
def sgd_after_a_long_warm_up():
    rate = optax.warmup_cosine_decay_schedule(0, 0.1, 400, 900)
    classify(optax.sgd(rate, momentum=0.9), rows=batches(900), probe=True)


@healthy
def warm_restarts():
    cycle = {"init_value": 0.03, "peak_value": 0.03, "warmup_steps": 0, "decay_steps": 250}
    classify(optax.adam(optax.sgdr_schedule([cycle] * 4)), rows=batches(1000), probe=True)


@healthy
def a_last_batch_of_one():
    classify(rows=epochs(16, 32, 1377), names=("xent", None, "test/acc"))


@healthy
def a_last_batch_of_three():
    classify(optax.adam(1e-2), rows=epochs(10, 25, 1378), names=("loss", None, None))


@healthy
def one_example_at_a_time():
    classify(optax.sgd(0.02), rows=batches(2000, 1), probe=True, every=(1, 200))


@healthy
def frozen_by_a_mask():
    parts = {"layer00": "frozen", "layer01": "trained", "layer02": "trained"}
    both = {"frozen": optax.set_to_zero(), "trained": optax.adam(3e-3)}
    classify(optax.multi_transform(both, parts), probe=True)


@healthy
def sparse_relus():
    classify(params=mlp([64, 64, 128, 10], bias=-0.45), rows=batches(700, 16), probe=True)


@healthy
def accumulated_gradients():
    classify(optax.MultiSteps(optax.adam(5e-3), 4), rows=batches(1000, 8), probe=True)


@healthy
def weights_in_bfloat16():
    classify(optax.adam(5e-3), mlp([64, 32, 32, 10], dtype="bfloat16"), probe=True)


@healthy
def sigmoids_under_adam():
    params = mlp([64, 32, 32, 32, 32, 10])
    classify(optax.adam(1e-2), params, activation=jax.nn.sigmoid, probe=True)


@healthy
def noisy_labels():
    classify(optax.adam(1e-3), labels=noisy(0.5), names=("cross_entropy", None, None))


@healthy
def a_dozen_rows():
    classify(every=(60, 60), names=("train_loss", "val_loss", "val_acc"))


@healthy
def resumed_and_flat(run):
    with run() as first:
        params = classify()
    with run(resume=first.id):
        classify(optax.sgd(1e-4), params, first=700)


@healthy
def a_new_run_from_a_checkpoint(run):
    with run():
        params = classify()
    with run():
        classify(optax.sgd(1e-4), params, first=700, probe=True)


@broken("not_learning", "blow_up")
def adam_at_a_rate_of_one():
    classify(optax.adam(1.0))


@broken("dead_units")
def relus_killed_by_the_rate():
    classify(optax.adam(1.0), probe=True)


@broken("not_learning")
def a_rate_far_too_low():
    classify(optax.sgd(1e-5), probe=True)


@broken("not_learning")
def a_rate_of_zero():
    classify(optax.sgd(0.0), names=("ce", None, "accuracy"), every=(10, 50))


@broken("blow_up", "non_finite")
def ascent():
    classify(optax.adam(-1e-3))


@broken("not_learning")
def labels_of_other_examples():
    fresh = np.random.default_rng(3)
    spoil = lambda i, x, y: (x, fresh.permutation(Y)[: len(y)])
    classify(params=mlp([64, 32, 32, 10], 2), spoil=spoil, names=("loss", None, None))


@broken("not_learning")
def inputs_of_zero():
    classify(spoil=lambda i, x, y: (0 * x, y), names=("loss", None, "val/accuracy"))


@broken("not_learning", "overfit")
def random_labels_learnt_by_heart():
    names = "loss", "val/loss", "val/accuracy"
    classify(optax.adam(1e-2), rows=batches(700, among=200), labels=noisy(1), names=names)


@broken("overfit")
def few_noisy_examples():
    classify(rows=batches(1200, among=150), labels=noisy(0.3), probe=True)


@broken("overfit")
def overfitting_seen_only_in_validation():
    names = None, "val/loss", None
    classify(rows=batches(1500, among=150), labels=noisy(0.3), names=names, every=(1, 50))


@broken("spike")
def three_poisoned_batches():
    classify(spoil=lambda i, x, y: (30 * x, (y + 1) % 10) if 400 <= i < 403 else (x, y))


@broken("spike")
def one_batch_of_wrong_labels():
    classify(spoil=lambda i, x, y: (x, (y + (i == 450)) % 10), probe=True)


@broken("spike")
def a_rate_that_jumps_for_a_while():
    classify(reckless(350, 354, 0.15), activation=jnp.tanh, rows=batches(900))


@broken("blow_up", "not_learning")
def a_rate_that_jumps_for_good():
    classify(reckless(350, 700, 1.0))


@broken("dead_units")
def a_layer_that_dies_midway():
    classify(reckless(300, 330, 2.0), probe=True)


@broken("dead_units")
def a_bias_far_below_zero():
    classify(params=mlp([64, 32, 32, 10], bias=-10), probe=True)


@broken("dead_units")
def saturated_by_raw_inputs():
    spoil = lambda i, x, y: (4000 * x + 2000, y)
    classify(optax.sgd(0.01), activation=jnp.tanh, spoil=spoil, probe=True)


@broken("vanishing_gradients")
def fourteen_sigmoids():
    params = mlp([64, *[16] * 14, 10])
    classify(optax.sgd(0.1), params, activation=jax.nn.sigmoid, rows=batches(300), probe=True)


@broken("vanishing_gradients")
def weights_far_too_small():
    params = mlp([64, *[16] * 6, 10], 0.05)
    classify(optax.sgd(0.05), params, activation=jnp.tanh, rows=batches(300), probe=True)


@broken("lost_updates")
def small_steps_in_bfloat16():
    classify(optax.sgd(1e-3), mlp([64, 32, 32, 10], dtype="bfloat16"), probe=True)


@broken("lost_updates")
def adam_in_bfloat16():
    classify(optax.adam(3e-5), mlp([64, 32, 32, 10], dtype="bfloat16"), probe=True)


# Regression, by hand and under vmap.


def regress(rates, noise=0.1, steps=600, name="mse", scale=1.0, tails=np.inf):
    luck = np.random.default_rng(0)
    x = luck.normal(size=(steps, 16, 4)).astype("f4")
    errors = luck.standard_t(min(tails, 1e3), (steps, 16))
    y = (scale * (np.sin(2 * x[..., 0]) + x[..., 1] * x[..., 2] + noise * errors)).astype("f4")
    loss = lambda params, x, y: jnp.mean((forward(params, x, jnp.tanh)[:, 0] - y) ** 2)

    def lane(rate):
        def step(params, given):
            i, x, y = given
            value, grads = jax.value_and_grad(loss)(params, x, y)
            mc.snapshot(name, value, i)
            return jax.tree.map(lambda p, g: p - rate * g, params, grads), None

        jax.lax.scan(step, mlp([4, 32, 1]), (jnp.arange(steps), x, y))

    jax.jit(mc.buffered(jax.vmap(lane)))(jnp.array(rates))
    jax.effects_barrier()


@healthy
def regression():
    regress([0.05], steps=3000)


@healthy
def regression_with_heavy_tails():
    regress([0.03], noise=0.2, tails=2.5, steps=3000)


@healthy
def a_sweep_that_learns(run):
    with run(chains={"lr": (rates := [0.02, 0.04, 0.06, 0.08])}):
        regress(rates, steps=3000, name="train/l2_loss")


@broken("not_learning")
def one_lane_that_does_not_learn(run):
    with run(chains={"lr": (rates := [0.05, 1e-7, 0.03])}):
        regress(rates, steps=3000)


@broken("blow_up", "non_finite")
def regression_that_diverges():
    regress([0.6])


# Linen: a language model and a convolutional network.

TEXT = np.frombuffer(" ".join(f"{n} is {n * n:b}." for n in range(3000)).encode(), np.uint8)
VOCABULARY, TOKENS = np.unique(TEXT, return_inverse=True)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(len(VOCABULARY), 24)(tokens) + nn.Embed(16, 24)(jnp.arange(16))
        x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(24)(nn.gelu(nn.Dense(48)(nn.LayerNorm()(x))))
        return nn.Dense(len(VOCABULARY))(nn.LayerNorm()(x))


def language_model(optimizer, text=TOKENS, among=40_000, garbled=(), probe=False, steps=400):
    model, luck = Transformer(), np.random.default_rng(0)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 16), int))
    loss = lambda params, rows: cross_entropy(model.apply(params, rows[:, :-1]), rows[:, 1:]).mean()
    step, state, validate = descent(loss, optimizer, probe), optimizer.init(params), jax.jit(loss)
    held_out = text[luck.integers(50_000, 60_000, (32, 1)) + np.arange(17)]
    for i in range(steps):
        rows = text[luck.integers(0, among, (8, 1)) + np.arange(17)]
        rows = luck.integers(0, len(VOCABULARY), rows.shape) if i in garbled else rows
        params, state, value = step(params, state, rows)
        mc.snapshot("train", {"nll": value}, i)
        if i % 25 == 24:
            mc.snapshot("eval/perplexity", jnp.exp(validate(params, held_out)), i)


@healthy
def a_transformer():
    language_model(optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, 40, 400)), probe=True)


@broken("not_learning")
def a_transformer_on_random_tokens():
    language_model(optax.adam(3e-3), np.random.default_rng(1).integers(0, len(VOCABULARY), 70_000))


@broken("spike")
def a_transformer_with_a_garbled_shard():
    language_model(optax.adam(3e-3), garbled=range(300, 305))


@broken("overfit")
def a_transformer_on_a_page_of_text():
    language_model(optax.adam(3e-3), np.roll(TOKENS, -61_000), 120)


class ConvNet(nn.Module):
    bias: float

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (3, 3), 2, bias_init=nn.initializers.constant(self.bias))(x)
        return nn.Dense(10)(nn.relu(x).reshape(len(x), -1))


def convolve(bias):
    model, images, optimizer = ConvNet(bias), X.reshape(-1, 8, 8, 1), optax.adam(5e-3)
    params = jax.jit(model.init)(jax.random.key(0), images[:1])
    loss = lambda params, x, y: cross_entropy(model.apply(params, x), y).mean()
    step, state = descent(loss, optimizer, probe=True), optimizer.init(params)
    for i, rows in enumerate(batches(300)):
        params, state, value = step(params, state, images[rows], Y[rows])
        mc.snapshot("metrics", {"loss": value, "lr": 5e-3}, i)


@healthy
def a_convolutional_network():
    convolve(0.0)


@broken("dead_units")
def dead_channels():
    convolve(-5.0)


# NNX, Equinox and Keras.


def with_nnx(optimizer, activation=nnx.relu, depth=2, dtype=jnp.float32):
    rngs, sizes = nnx.Rngs(0), [64, *[24] * depth, 10]
    linears = [nnx.Linear(a, b, rngs=rngs, param_dtype=dtype) for a, b in pairwise(sizes)]
    model = nnx.Sequential(*[each for one in linears for each in (one, activation)][:-1])
    graph, params = nnx.split(model)
    loss = lambda params, x, y: cross_entropy(nnx.merge(graph, params)(x), y).mean()
    step, state = descent(loss, optimizer, probe=True), optimizer.init(params)
    for i, rows in enumerate(batches(400)):
        params, state, value = step(params, state, X[rows], Y[rows])
        if i % 5 == 0:
            mc.snapshot("TrainLoss", value, i)


@healthy
def nnx_with_lion():
    with_nnx(optax.lion(1e-3), nnx.gelu)


@broken("vanishing_gradients")
def nnx_with_nine_sigmoids():
    with_nnx(optax.sgd(0.05, momentum=0.9), nnx.sigmoid, 9)


@broken("lost_updates")
def nnx_in_float16():
    with_nnx(optax.sgd(1e-4), dtype=jnp.float16)


def autoencode(optimizer, sign=1):
    """A variational autoencoder."""
    keys = jax.random.split(jax.random.key(0), 602)
    model = eqx.nn.MLP(64, 8, 32, 1, key=keys[-1]), eqx.nn.MLP(4, 64, 32, 1, key=keys[-2])

    def loss(model, x, key):
        mean, log_sd = jnp.split(jax.vmap(model[0])(x), 2, axis=1)
        logits = jax.vmap(model[1])(mean + jnp.exp(log_sd) * jax.random.normal(key, mean.shape))
        fit = optax.sigmoid_binary_cross_entropy(logits, x).sum(1).mean()
        kl = (mean**2 + jnp.exp(2 * log_sd) - 1 - 2 * log_sd).sum(1).mean() / 2
        return sign * (fit + kl), {"elbo": -fit - kl, "recon_loss": fit, "kl_loss": kl}

    @eqx.filter_jit
    def step(model, state, x, key):
        grads, figures = eqx.filter_grad(loss, has_aux=True)(model, x, key)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, figures

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for i, (rows, key) in enumerate(zip(batches(600), keys, strict=False)):
        model, state, figures = step(model, state, X[rows], key)
        mc.snapshot("vae", figures, i)


@healthy
def an_equinox_autoencoder():
    autoencode(optax.adam(3e-3))


@broken("blow_up", "non_finite")
def an_elbo_that_is_minimised():
    autoencode(optax.adam(2e-4), sign=-1)


@broken("not_learning")
def an_elbo_whose_gradients_are_clipped_away():
    autoencode(optax.chain(optax.clip_by_global_norm(1e-6), optax.sgd(0.01)))


def with_keras(rate, among=SEEN, labels=Y, count=15):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda n, logs: mc.snapshot("fit", logs, n)
    )
    held_out = X[SEEN:], Y[SEEN:]
    options = {"validation_data": held_out, "callbacks": [record], "verbose": 0}
    model.fit(X[:among], labels[:among], 64, count, **options)


@healthy
def keras_by_epoch():
    with_keras(3e-3)


@broken("overfit")
def keras_on_few_examples():
    with_keras(3e-2, 192, noisy(0.3), 40)


@broken("not_learning")
def keras_at_a_rate_far_too_low():
    with_keras(1e-7)


# Reinforcement learning: a walk to the right end of a corridor.

LENGTH, HORIZON = 8, 16


def walk(act, key, walkers):
    """The places, actions and rewards, by time and walker."""

    def move(place, key):
        action = act(jax.nn.one_hot(place, LENGTH), key)
        then = jnp.clip(place + 2 * action - 1, 0, LENGTH - 1)
        return then, (place, action, (then / (LENGTH - 1)) ** 2, then)

    return jax.lax.scan(move, jnp.zeros(walkers, int), jax.random.split(key, HORIZON))[1]


def reinforce(rates, sign=1, walkers=4, name="episode_return", cost=0.0):
    def loss(params, key):
        act = lambda seen, key: jax.random.categorical(key, forward(params, seen))
        places, actions, rewards, _ = walk(act, key, walkers)
        returns = rewards.sum(0) - cost
        logits = forward(params, jax.nn.one_hot(places, LENGTH))
        advantages = sign * (returns - returns.mean())
        return (cross_entropy(logits, actions) * advantages).mean(), returns.mean()

    def lane(rate, key):
        def step(carry, i):
            params, state = carry
            graded = jax.value_and_grad(loss, has_aux=True)
            (value, mean), grads = graded(params, jax.random.fold_in(key, i))
            mc.snapshot("train", {"loss": value, name: mean}, i)
            updates, state = optax.adam(rate).update(grads, state)
            return (optax.apply_updates(params, updates), state), None

        params = mlp([LENGTH, 16, 2], 0.5)
        jax.lax.scan(step, (params, optax.adam(rate).init(params)), jnp.arange(400))

    keys = jax.random.split(jax.random.key(0), len(rates))
    jax.jit(mc.buffered(jax.vmap(lane)))(jnp.array(rates), keys)
    jax.effects_barrier()


@healthy
def policy_gradients():
    reinforce([3e-3])


@healthy
def policy_gradients_with_costs_over_seeds():
    reinforce([5e-3] * 4, name="reward", cost=14)


@broken("not_learning")
def a_policy_that_climbs_the_wrong_way():
    reinforce([3e-3], sign=-1)


@broken("not_learning")
def a_policy_with_no_baseline_to_beat():
    reinforce([3e-3], walkers=1)


@broken("not_learning")
def one_agent_of_three_that_does_not_learn(run):
    with run(chains={"lr": (rates := [3e-3, 1e-2, 1e-6])}):
        reinforce(rates)


def q_learn(optimizer, name="charts/episodic_return"):
    def loss(params, target, key, greed):
        def act(seen, key):
            best, luck = forward(params, seen).argmax(1), jax.random.uniform(key, (2, len(seen)))
            return jnp.where(luck[0] < greed, best, luck[1] < 0.5)

        places, actions, rewards, then = walk(act, key, 4)
        wanted = rewards + 0.95 * forward(target, jax.nn.one_hot(then, LENGTH)).max(-1)
        values = forward(params, jax.nn.one_hot(places, LENGTH))
        errors = jnp.take_along_axis(values, actions[..., None], -1)[..., 0] - wanted
        return jnp.mean(errors**2), rewards.sum(0).mean()

    @jax.jit
    def step(params, target, state, i):
        key, greed = jax.random.fold_in(jax.random.key(0), i), jnp.minimum(i / 600, 0.9)
        figures, grads = jax.value_and_grad(loss, has_aux=True)(params, target, key, greed)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, figures

    params = target = mlp([LENGTH, 32, 2], 0.1)
    state, step = optimizer.init(params), mc.probe(step, every=50)
    for i in range(800):
        target = params if i % 40 == 0 else target
        params, state, (value, mean) = step(params, target, state, i)
        mc.snapshot("losses/td_loss", value, i)
        if name:
            mc.snapshot(name, mean, i)


@healthy
def q_learning():
    q_learn(optax.adam(5e-3))


@healthy
def q_learning_that_records_no_return():
    q_learn(optax.adam(5e-3), None)


# A GAN, and an optimiser.


def gan(rate, name="moment_gap"):
    optimizers = optax.adam(rate, 0.5), optax.adam(3e-3, 0.5)
    params = mlp([2, 16, 2]), mlp([2, 32, 1], seed=1)

    def step(carry, i):
        params, states = carry
        noise, real = jax.random.normal(jax.random.fold_in(jax.random.key(0), i), (2, 64, 2))
        real = real / 2 + jnp.array([3.0, -2.0])
        surprise = lambda d, x, sign: jax.nn.softplus(-sign * forward(d, x)).mean()
        fake = forward(params[0], noise)
        g_loss = lambda g: surprise(params[1], forward(g, noise), 1)
        d_loss = lambda d: surprise(d, real, 1) + surprise(d, fake, -1)
        graded = [jax.value_and_grad(f)(p) for f, p in zip((g_loss, d_loss), params, strict=True)]
        gap = jnp.linalg.norm(fake.mean(0) - real.mean(0))
        mc.snapshot("gan", {"g_loss": graded[0][0], "d_loss": graded[1][0], name: gap}, i)
        updates, states = zip(
            *(optimizers[k].update(graded[k][1], states[k]) for k in (0, 1)), strict=True
        )
        return (optax.apply_updates(params, updates), states), None

    if name != "fid":
        mc.describe(f"gan/{name}", goal="min")
    states = tuple(each.init(own) for each, own in zip(optimizers, params, strict=True))
    jax.jit(mc.buffered(lambda: jax.lax.scan(step, (params, states), jnp.arange(1500))))()
    jax.effects_barrier()


@healthy
def a_gan_with_a_goal():
    gan(2e-3)


@healthy
def a_gan_with_a_score():
    gan(1e-3, "fid")


@broken("not_learning")
def a_generator_that_stands_still():
    gan(1e-7)


@healthy
def lbfgs():
    valley = lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    solver, x = optax.lbfgs(), jnp.zeros(6)

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(valley)(x)
        updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=valley)
        return x + updates, state, value

    state = solver.init(x)
    mc.describe("f", goal="min")
    for i in range(60):
        x, state, value = step(x, state)
        mc.snapshot("f", value, i)
