"""Thirty healthy and thirty broken tiny trainings, on seeded synthetic data.

The cases are model-labelled, and were written without sight of the rules that judge them.
"""

import itertools
import os
import time
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import monitor_client as mc

from . import broken, healthy

# Data


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def soils(n=4096, seed=0, wrong=0.0):
    """Twelve readings and one of four classes, with a share of the labels drawn at random."""
    x, rng = normal(seed, n, 12), np.random.default_rng(seed + 50)
    y = (np.tanh(x @ normal(90, 12, 8) / 3) @ normal(91, 8, 4)).argmax(1)
    return x, np.where(rng.random(n) < wrong, rng.integers(4, size=n), y).astype(np.int32)


def pumps(n=4096, seed=0, noise=0.1):
    """Six settings and a smooth response."""
    x = normal(seed, n, 6)
    y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2] * x[:, 2:3] + 0.6 * x[:, 3:4]
    return x, y + noise * normal(seed + 50, n, 1)


def scratches(n=1024, seed=0):
    """Noisy pictures with a horizontal or a vertical line."""
    x, y = 0.7 * normal(seed, n, 6, 6, 1), np.arange(n, dtype=np.int32) % 2
    x[np.arange(n), np.random.default_rng(seed).integers(6, size=n)] += 1
    return np.where(y[:, None, None, None], x, x.swapaxes(1, 2)), y


def sentences(n=2048, seed=0):
    """Tokens and their successors, from a Markov chain over 24 words. Token 0 is padding."""
    rng, logits = np.random.default_rng(seed), 2 * normal(92, 24, 23)
    tokens = [rng.integers(1, 24, size=n)]
    for _ in range(10):
        tokens.append(1 + (logits[tokens[-1]] + rng.gumbel(size=(n, 23))).argmax(1))
    tokens = np.stack(tokens, 1).astype(np.int32)
    return tokens[:, :-1], tokens[:, 1:]


def spectra(n=2048, seed=0):
    return np.tanh(normal(seed, n, 3) @ normal(93, 3, 12)) + 0.05 * normal(seed + 50, n, 12)


def batches(data, steps, size=32, seed=1):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.integers(len(data[0]), size=size)
        yield tuple(each[rows] for each in data)


def with_keys(stream):
    key = jax.random.key(3)
    for batch in stream:
        key, subkey = jax.random.split(key)
        yield (*batch, subkey)


# Plain models, and loops


def dense(*sizes, gain=1.4, seed=10):
    return [
        {"w": normal(seed + i, a, b) * (gain / a**0.5), "b": np.zeros(b, np.float32)}
        for i, (a, b) in enumerate(itertools.pairwise(sizes))
    ]


def mlp(layers, x, act=jax.nn.relu):
    for layer in layers[:-1]:
        x = act(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def cast(tree, dtype):
    return jax.tree.map(lambda each: each.astype(dtype), tree)


def stacked(trees):
    return jax.tree.map(lambda *each: np.stack(each), *trees)


def xent(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y).mean()


def classify(params, x, y, act=jax.nn.relu):
    return xent(mlp(params, x, act), y)


def regress(params, x, y, act=jax.nn.relu):
    return jnp.mean((mlp(params, x, act) - y) ** 2)


def stepper(loss_fn, optimizer):
    def step(params, state, *batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def fit(loss_fn, params, optimizer, stream, name="loss", val=None, val_name="val_loss"):
    params = jax.device_put(params)
    step, evaluate = mc.probe(jax.jit(stepper(loss_fn, optimizer))), jax.jit(loss_fn)
    state = jax.jit(optimizer.init)(params)
    for i, batch in enumerate(stream):
        if val is not None and i % 20 == 0:
            mc.log({val_name: evaluate(params, *val)}, i)
        params, state, loss = step(params, state, *batch)
        mc.log({name: loss}, i)


def fit_in_scan(loss_fn, optimizer, stream):
    """A function that trains the weights that it is given, in one compiled loop."""
    stream, step = list(stream), mc.probe(stepper(loss_fn, optimizer))

    def body(carry, item):
        params, state, loss = step(*carry, *item[1])
        mc.snapshot("loss", loss, item[0])
        return (params, state), None

    items = np.arange(len(stream)), stacked(stream)
    return lambda params: jax.lax.scan(body, (params, optimizer.init(params)), items)[0][0]


def numpy_init(key, shape, dtype=jnp.float32):
    """LeCun's normal initialiser, with nothing to compile."""
    return jnp.asarray(normal(sum(shape), *shape) / float(np.prod(shape[:-1])) ** 0.5, dtype)


def linen_params(model, *inputs):
    shapes, seeds = jax.eval_shape(model.init, jax.random.key(0), *inputs), itertools.count(20)

    def draw(path, leaf):
        if leaf.ndim == 1:
            return np.full(leaf.shape, path[-1].key == "scale", np.float32)
        return normal(next(seeds), *leaf.shape) / float(np.prod(leaf.shape[:-1])) ** 0.5

    return jax.tree.map_with_path(draw, shapes)


class Decoder(nn.Module):
    width: int = 24
    mask_padding: bool = False

    @nn.compact
    def __call__(self, tokens):
        n = tokens.shape[1]
        h = nn.Embed(24, self.width)(tokens) + nn.Embed(n, self.width)(jnp.arange(n))
        q, k, v = jnp.split(nn.Dense(3 * self.width)(h), 3, axis=-1)
        mask = np.tri(n, dtype=bool)
        if self.mask_padding:
            mask = mask & (tokens != 0)[:, None, :]
        scores = jnp.where(mask, q @ k.mT / self.width**0.5, -jnp.inf)
        h = h + jax.nn.softmax(scores) @ v
        return nn.Dense(24)(h + nn.relu(nn.Dense(self.width)(h)))


def fit_decoder(model, optimizer, stream):
    val = sentences(128, 7)
    loss = lambda params, x, y: xent(model.apply(params, x), y)
    fit(loss, linen_params(model, val[0]), optimizer, stream, "train/loss", val, "eval/loss")


class Perceptron(nnx.Module):
    def __init__(self, inputs, outputs, bias=0.0, drop=0.0):
        rngs = nnx.Rngs(0)
        linear = partial(nnx.Linear, kernel_init=numpy_init, rngs=rngs)
        self.first = linear(inputs, 32)
        self.second = linear(32, 32, bias_init=nnx.initializers.constant(bias))
        self.head = linear(32, outputs)
        self.drop = nnx.Dropout(drop, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.second(nnx.relu(self.first(x))))))


def fit_nnx(model, loss_fn, optimizer, stream):
    @mc.probe
    @nnx.jit
    def step(model, optimizer, *batch):
        loss, grads = nnx.value_and_grad(loss_fn)(model, *batch)
        optimizer.update(model, grads)
        return loss

    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for i, batch in enumerate(stream):
        mc.log({"train_loss": step(model, optimizer, *batch)}, i)


def equinox_mlp(inputs, outputs, width=32, act=jax.nn.relu):
    key = jax.random.key(0)
    model = eqx.filter_eval_shape(eqx.nn.MLP, inputs, outputs, width, 2, act, key=key)
    weights = [a for p in dense(inputs, width, width, outputs) for a in (p["w"].T, p["b"])]
    where = lambda m: [a for layer in m.layers for a in (layer.weight, layer.bias)]
    return eqx.tree_at(where, model, jax.device_put(weights))


def fit_equinox(model, loss_fn, optimizer, stream, val=None):
    @mc.probe
    @eqx.filter_jit
    def step(model, state, *batch):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, *batch)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    state = jax.jit(optimizer.init)(eqx.filter(model, eqx.is_array))
    evaluate = eqx.filter_jit(loss_fn)
    for i, batch in enumerate(stream):
        model, state, loss = step(model, state, *batch)
        mc.log({"loss": {"train": loss}}, i)
        if val is not None and i % 20 == 0:
            mc.log({"loss": {"valid": evaluate(model, *val)}}, i)


def fit_keras(data, val, width, rate, epochs):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def layer(units, activation=None):
        init = lambda shape, dtype=None: numpy_init(None, shape)
        return keras.layers.Dense(units, activation, kernel_initializer=init)

    labels = data[1].ndim == 1
    inputs = keras.Input(data[0].shape[1:])
    model = keras.Sequential([inputs, layer(width, "relu"), layer(4 if labels else 1)])
    model.compile(
        keras.optimizers.Adam(rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True) if labels else "mse",
        metrics=["accuracy" if labels else "mae"],
    )
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: mc.log(logs, epoch))
    options = {"validation_batch_size": len(val[0]), "shuffle": False, "verbose": 0}
    model.fit(*data, 64, epochs, validation_data=val, callbacks=[record], **options)


def dropout_loss(params, x, y, key):
    act = lambda h: jax.nn.relu(h) * jax.random.bernoulli(key, 0.7, h.shape) / 0.7
    return classify(params, x, y, act)


def flow_loss(params, x, key):
    draws = jax.random.normal(key, (len(x), 13))
    noise, t = draws[:, :12], jax.nn.sigmoid(draws[:, 12:])
    return regress(params, jnp.hstack([t * x + (1 - t) * noise, t]), x - noise)


def dock(sign):
    """REINFORCE over three seeds. A boat earns up to 1 a step for being near its berth."""
    optimizer = optax.adam(0.01)

    def loss_fn(params, noise):
        def move(x, eps):
            action = mlp(params, x, jnp.tanh) + 0.5 * eps
            after = x + 0.3 * jnp.clip(action, -1, 1)
            return after, (x, action, jnp.exp(-(after[:, 0] ** 2)))

        xs, actions, rewards = jax.lax.stop_gradient(jax.lax.scan(move, noise[0], noise[1:])[1])
        returns = rewards.sum(0)
        logp = -2 * ((actions - mlp(params, xs, jnp.tanh)) ** 2).sum((0, 2))
        return sign * jnp.mean(logp * (returns - returns.mean())), returns.mean()

    def update(carry, item):
        (loss, score), grads = jax.value_and_grad(loss_fn, has_aux=True)(carry[0], item[1])
        updates, state = optimizer.update(grads, carry[1])
        mc.log({"episode_return": score, "policy_loss": loss}, item[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def train(params, noise):
        return jax.lax.scan(update, (params, optimizer.init(params)), (jnp.arange(150), noise))[0]

    params = stacked([dense(1, 8, 1, gain=0.2, seed=seed) for seed in (0, 10, 20)])
    jax.block_until_ready(jax.jit(jax.vmap(train))(params, normal(4, 3, 150, 9, 64, 1)))


def corridor(discount):
    """Q-learning with a target network, in ten cells of which the last pays 1 a step."""
    cells, rng = np.eye(10, dtype=np.float32), np.random.default_rng(0)

    def loss_fn(params, target, s, a, r, after):
        goal = r + discount * mlp(target, after).max(1)
        return jnp.mean((mlp(params, s)[jnp.arange(len(a)), a] - goal) ** 2)

    optimizer, values = optax.sgd(0.05), jax.jit(mlp)
    params = target = jax.device_put(dense(10, 32, 2, gain=0.5))
    step, state = mc.probe(jax.jit(stepper(loss_fn, optimizer))), optimizer.init(params)
    for i in range(600):
        if i % 20 == 0:
            target, q = params, np.asarray(values(params, cells))
            s, total = np.arange(10), 0.0
            for _ in range(15):
                s = np.clip(s + 2 * q[s].argmax(1) - 1, 0, 9)
                total += np.mean(s == 9)
            mc.log({"eval/return": total, "q_mean": q.mean()}, i)
        s, a = rng.integers(10, size=64), rng.integers(2, size=64)
        after = np.clip(s + 2 * a - 1, 0, 9)
        batch = cells[s], a, cells[after, 9], cells[after]
        params, state, loss = step(params, state, target, *batch)
        mc.log({"td_loss": loss}, i)


# Healthy


@healthy
def softmax_regression_by_hand():
    @mc.probe
    @jax.jit
    def step(params, x, y):
        loss, grads = jax.value_and_grad(classify)(params, x, y)
        return jax.tree.map(lambda w, g: w - 0.2 * g, params, grads), loss

    params = jax.device_put(dense(12, 4, gain=0.0))
    for i, batch in enumerate(batches(soils(), 300)):
        params, loss = step(params, *batch)
        mc.snapshot("loss", loss, i)


@healthy
def cosine_with_warm_restarts():
    cycles = [optax.cosine_decay_schedule(0.02, 150)] * 4
    optimizer = optax.adam(optax.join_schedules(cycles, [150, 300, 450]))
    fit(regress, dense(6, 32, 1), optimizer, batches(pumps(), 600, 64), val=pumps(256, 7))


@healthy
def one_example_at_a_time():
    fit(classify, dense(12, 16, 4), optax.sgd(0.02), batches(soils(), 1200, 1), val=soils(256, 7))


@healthy
def augmentation_grows_and_training_loss_with_it():
    stream = enumerate(batches(soils(), 600, 64))
    noisy = ((x + 0.5 * i / 600 * normal(i, 64, 12), y) for i, (x, y) in stream)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 600))
    fit(classify, dense(12, 32, 4), optimizer, noisy, "train_loss", soils(512, 7))


@healthy
def probe_on_a_frozen_backbone():
    def loss(params, x, y):
        features = jnp.tanh(mlp(jax.lax.stop_gradient(params["backbone"]), x))
        return classify(params["head"], features, y)

    params = {"backbone": dense(12, 64, 48, gain=1.0), "head": dense(48, 4, seed=30)}
    fit(loss, params, optax.adam(0.02), batches(soils(), 400))


@healthy
def bfloat16_with_full_master_weights():
    loss = lambda p, x, y: classify(*cast((p, x), jnp.bfloat16), y)
    fit(loss, dense(12, 32, 4), optax.adamw(2e-3), batches(soils(), 400))


@healthy
def residual_branches_start_at_zero():
    def loss(params, x, y):
        for block in params["blocks"]:
            x = x + mlp(block, x)
        return classify(params["head"], x, y)

    blocks = [dense(12, 16, seed=s) + dense(16, 12, gain=0.0) for s in (20, 21)]
    fit(loss, {"blocks": blocks, "head": dense(12, 4)}, optax.sgd(0.1), batches(soils(), 400))


@healthy
def likelihood_passes_through_zero():
    def nll(params, x, y):
        mean, log_sd = jnp.split(mlp(params, x, jnp.tanh), 2, axis=1)
        return jnp.mean(log_sd + 0.5 * ((y - mean) * jnp.exp(-log_sd)) ** 2)

    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 600))
    fit(nll, dense(6, 32, 2, gain=0.5), optimizer, batches(pumps(), 600, 64), "nll")


@healthy
def gradients_accumulate_over_four_calls():
    optimizer = optax.MultiSteps(optax.sgd(0.2), 4)
    fit(classify, dense(12, 24, 4), optimizer, batches(soils(), 600, 16))


@healthy
def batch_size_doubles_twice():
    stream = itertools.chain(*(batches(pumps(), 150, size, size) for size in (16, 32, 64)))
    fit(regress, dense(6, 24, 1), optax.sgd(0.03), stream, "mse")


@healthy
def least_squares_down_to_rounding():
    x = normal(0, 64, 6)
    stream = [(x, x @ normal(1, 6, 1))] * 400
    jax.block_until_ready(jax.jit(fit_in_scan(regress, optax.sgd(0.1), stream))(dense(6, 1)))


@healthy
def ensemble_of_four_seeds():
    train = fit_in_scan(classify, optax.sgd(0.05, 0.9), batches(soils(), 300))
    members = stacked([dense(12, 16, 4, seed=10 * seed) for seed in range(1, 5)])
    jax.block_until_ready(jax.jit(jax.vmap(train))(members))


@healthy
def linen_convolution_finds_scratches():
    pool = lambda h: nn.relu(h).max((1, 2))
    model, data = nn.Sequential([nn.Conv(8, (3, 3)), pool, nn.Dense(2)]), scratches()
    loss = lambda p, x, y: xent(model.apply(p, x), y)
    fit(loss, linen_params(model, data[0]), optax.adam(0.01), batches(data, 250, 16))


@healthy
def language_model_reaches_the_entropy_of_its_text():
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.01, 40, 300)
    fit_decoder(Decoder(), optax.adamw(schedule), batches(sentences(), 300, 16))


@healthy
def autoencoder_with_an_annealed_prior():
    def loss(params, x, eps, beta):
        mean, log_sd = jnp.split(mlp(params["encoder"], x), 2, axis=1)
        error = 12 * regress(params["decoder"], mean + jnp.exp(log_sd) * eps, x)
        return error + beta * jnp.sum(mean**2 / 2 + jnp.exp(2 * log_sd) / 2 - log_sd - 0.5) / len(x)

    params = {"encoder": dense(12, 24, 6, gain=0.5), "decoder": dense(3, 24, 12)}
    stream = enumerate(batches((spectra(),), 500))
    annealed = ((x, normal(i, 32, 3), min(1.0, i / 350)) for i, (x,) in stream)
    fit(loss, params, optax.adam(0.01), annealed, "neg_elbo")


@healthy
def nnx_with_heavy_dropout():
    loss = lambda model, x, y: xent(model(x), y)
    fit_nnx(Perceptron(12, 4, drop=0.5), loss, optax.sgd(0.2), batches(soils(), 250))


@healthy
def nnx_recommender_starts_on_a_plateau():
    class Factors(nnx.Module):
        def __init__(self):
            small = lambda *args: 0.03 * numpy_init(*args)
            self.users = nnx.Embed(200, 4, embedding_init=small, rngs=nnx.Rngs(0))
            self.items = nnx.Embed(50, 4, embedding_init=small, rngs=nnx.Rngs(1))

    users, items = np.divmod(np.arange(10_000), 50)
    ratings = (normal(0, 200, 3) @ normal(1, 3, 50)).ravel() + 0.2 * normal(2, 10_000)
    loss = lambda m, u, i, r: jnp.mean(((m.users(u) * m.items(i)).sum(1) - r) ** 2)
    fit_nnx(Factors(), loss, optax.sgd(2.0), batches((users, items, ratings), 300, 128))


@healthy
def equinox_solves_a_differential_equation():
    def residual(model, t):
        u, slope = jax.vmap(lambda t: jax.jvp(lambda t: 1 + t * model(t), (t,), (jnp.ones(1),)))(t)
        return jnp.mean((slope + 2 * t * u) ** 2)

    stream = [(np.linspace(0, 2, 32, dtype=np.float32)[:, None],)] * 400
    optimizer = optax.adam(optax.cosine_decay_schedule(0.005, 400))
    fit_equinox(equinox_mlp(1, 1, 16, jnp.tanh), residual, optimizer, stream)


@healthy
def equinox_on_labels_of_which_half_are_random():
    loss = lambda model, x, y: xent(jax.vmap(model)(x), y)
    stream = batches(soils(20_000, wrong=0.5), 400, 64)
    fit_equinox(equinox_mlp(12, 4), loss, optax.sgd(0.1), stream, soils(1024, 7, 0.5))


@healthy
def keras_classifier():
    fit_keras(soils(1024), soils(256, 7), 24, 0.004, 14)


@healthy
def keras_regression_of_few_epochs():
    fit_keras(pumps(1024), pumps(256, 7), 24, 0.005, 6)


@healthy
def policy_gradient_docks_a_boat():
    dock(sign=-1)


@healthy
def q_learning_whose_error_jumps_with_each_target():
    corridor(discount=0.8)


@healthy
def adversarial_losses_stay_level():
    def critic_loss(critic, generator, z, real):
        fake = mlp(critic, mlp(generator, z), jnp.tanh)
        return jnp.mean(jax.nn.softplus(fake) + jax.nn.softplus(-mlp(critic, real, jnp.tanh)))

    def generator_loss(generator, critic, z):
        return jnp.mean(jax.nn.softplus(-mlp(critic, mlp(generator, z), jnp.tanh)))

    slow, fast = optax.sgd(0.03), optax.sgd(0.2)

    @mc.probe
    @jax.jit
    def step(generator, critic, z, real):
        critic, _, d = stepper(critic_loss, fast)(critic, fast.init(critic), generator, z, real)
        generator, _, g = stepper(generator_loss, slow)(generator, slow.init(generator), critic, z)
        gap = jnp.linalg.norm(generator[0]["b"] - 1.5)
        return generator, critic, {"d_loss": d, "g_loss": g, "mean_gap": gap}

    mc.describe("mean_gap", goal="min")
    generator, critic = jax.device_put((dense(2, 2, gain=0.7), dense(2, 16, 1, seed=20)))
    for i, (z, real) in enumerate(normal(0, 500, 2, 64, 2)):
        generator, critic, metrics = step(generator, critic, z, 1.5 + 0.7 * real)
        mc.log(metrics, i)


@healthy
def one_key_folded_with_the_step():
    loss = lambda p, x, y, key, i: dropout_loss(p, x, y, jax.random.fold_in(key, i))
    key = jax.random.key(0)
    stream = ((x, y, key, i) for i, (x, y) in enumerate(batches(soils(), 350)))
    fit(loss, dense(12, 32, 4), optax.sgd(0.1), stream)


@healthy
def float16_with_a_loss_scale_that_backs_off():
    @mc.probe
    @jax.jit
    def step(params, scale, x, y):
        scaled = lambda p: scale * classify(*cast((p, x), jnp.float16), y)
        loss, grads = jax.value_and_grad(scaled)(params)
        finite = jnp.isfinite(sum(g.sum() for g in jax.tree.leaves(grads)))
        move = lambda w, g: jnp.where(finite, w - 0.1 * g / scale, w)
        return jax.tree.map(move, params, grads), scale * jnp.where(finite, 1.02, 0.5), loss / scale

    params, scale = jax.device_put((dense(12, 32, 4), np.float32(2**15)))
    for i, batch in enumerate(batches(soils(), 400)):
        params, scale, loss = step(params, scale, *batch)
        mc.log({"loss": loss, "loss_scale": scale}, i)


@healthy
def weights_are_pruned_gradually():
    def loss(params, x, y, threshold):
        return classify([p | {"w": p["w"] * (abs(p["w"]) >= threshold)} for p in params], x, y)

    stream = enumerate(batches(soils(), 600, 64))
    pruning = ((x, y, np.float32(np.interp(i, [150, 400], [0, 0.25]))) for i, (x, y) in stream)
    fit(loss, dense(12, 48, 4), optax.sgd(0.2), pruning)


@healthy
def resumed_from_an_earlier_checkpoint(run):
    optimizer, stream = optax.sgd(0.01, 0.9), list(batches(pumps(), 450))
    step = mc.probe(jax.jit(stepper(regress, optimizer)))

    def train(params, state, steps):
        for i in steps:
            params, state, loss = step(params, state, *stream[i])
            mc.log({"loss": loss}, i)
        return params, state

    params = jax.device_put(dense(6, 32, 1))
    with run() as first:
        checkpoint = train(params, optimizer.init(params), range(200))
        train(*checkpoint, range(200, 260))
    with run(resume=first.id):
        train(*checkpoint, range(200, 450))


@healthy
def flow_matching_has_a_high_floor():
    stream = with_keys(batches((spectra(),), 400))
    fit(flow_loss, dense(13, 48, 12, gain=0.7), optax.adam(0.005), stream)


@healthy
def portfolio_maximises_its_sharpe_ratio():
    def sharpe(params, signals, returns):
        profit = jnp.tanh(mlp(params, signals)) * returns
        return profit.mean() / profit.std()

    mc.describe("sharpe", goal="max")
    stream = batches(pumps(20_000, noise=3.0), 400, 256)
    fit(sharpe, dense(6, 16, 1), optax.chain(optax.adam(0.005), optax.scale(-1)), stream, "sharpe")


# Broken


@broken("non_finite")
def logarithm_of_a_saturated_sigmoid():
    def loss(params, x, y):
        p = jax.nn.sigmoid(mlp(params, x))
        return -jnp.mean(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))

    x = normal(0, 2048, 6)
    fit(loss, dense(6, 16, 1), optax.adam(0.02), batches((x, np.float32(x[:, :1] > 0)), 300))


@broken("non_finite")
def distance_of_a_point_to_itself():
    def loss(model, x, y):
        z = jax.vmap(model)(x)
        distance = jnp.sqrt(((z[:, None] - z) ** 2).sum(-1))
        return jnp.where(y[:, None] == y, distance, jnp.exp(-distance)).mean()

    fit_equinox(equinox_mlp(12, 4), loss, optax.sgd(0.05), batches(soils(), 120))


@broken("non_finite")
def keras_table_has_a_missing_value():
    x, y = pumps(1024)
    x[700, 2] = np.nan
    fit_keras((x, y), pumps(256, 7), 24, 0.005, 6)


@broken("non_finite")
def float16_squares_overflow():
    x, y = pumps()
    loss = lambda *args: regress(*cast(args, jnp.float16))
    fit(loss, dense(6, 24, 1), optax.adam(0.01), batches((x, 200 + 40 * y), 200))


@broken("non_finite")
def language_model_meets_left_padding():
    stream = list(batches(sentences(), 180, 16))
    stream[130][0][3, :4] = 0
    fit_decoder(Decoder(mask_padding=True), optax.sgd(0.5), stream)


@broken("blow_up", "non_finite")
def one_feature_in_other_units():
    x, y = pumps()
    x[:, 4] *= 10.5
    fit(regress, dense(6, 1), optax.sgd(0.01), batches((x, y), 150, 256))


@broken("blow_up", "not_learning")
def gradient_is_added():
    optimizer = optax.chain(optax.scale_by_adam(), optax.scale(0.003))
    fit(classify, dense(12, 24, 4), optimizer, batches(soils(), 300), val=soils(256, 7))


@broken("blow_up", "non_finite")
def q_learning_with_a_discount_above_one():
    corridor(discount=1.5)


@broken("blow_up", "spike")
def warm_up_never_ends():
    optimizer = optax.adam(lambda count: 1e-3 * (count / 40) ** 3)
    loss = partial(regress, act=jax.nn.leaky_relu)
    fit(loss, dense(6, 24, 24, 1), optimizer, batches(pumps(), 500), "train/mse")


@broken("blow_up", "not_learning")
def momentum_above_one_in_every_seed():
    train = fit_in_scan(regress, optax.sgd(0.005, 1.03), batches(pumps(), 400))
    jax.block_until_ready(jax.jit(jax.vmap(train))(stacked([dense(6, 1, seed=s) for s in (1, 2)])))


@broken("spike")
def shard_marks_missing_targets_with_minus_99():
    stream = list(batches(pumps(), 600))
    for _, y in stream[330:334]:
        y[::4] = -99
    fit(regress, dense(6, 32, 1), optax.adam(0.005), stream)


@broken("spike")
def rate_is_fortyfold_for_five_steps():
    optimizer = optax.adam(lambda i: jnp.where((i >= 350) & (i < 355), 0.32, 0.008))
    fit(partial(regress, act=jax.nn.gelu), dense(6, 32, 1), optimizer, batches(pumps(), 800, 64))


@broken("not_learning")
def inputs_are_shuffled_without_their_labels():
    x, y = soils(30_000)
    data = np.random.default_rng(0).permutation(x), y
    loss = lambda model, x, y: xent(model(x), y)
    fit_nnx(Perceptron(12, 4), loss, optax.sgd(0.05), batches(data, 300))


@broken("not_learning", "lost_updates")
def new_weights_are_thrown_away():
    optimizer, params = optax.sgd(0.05, 0.9), jax.device_put(dense(12, 24, 4))
    step, state = mc.probe(jax.jit(stepper(classify, optimizer))), optimizer.init(params)
    for i, batch in enumerate(batches(soils(), 400)):
        _, state, loss = step(params, state, *batch)
        mc.log({"loss": loss}, i)


@broken("not_learning")
def policy_gradient_lacks_its_minus():
    dock(sign=1)


@broken("not_learning")
def keras_rate_is_far_too_small():
    fit_keras(soils(512), soils(256, 7), 24, 4e-9, 25)


@broken("overfit")
def keras_memorises_a_small_table():
    fit_keras(soils(128, wrong=0.3), soils(256, 7, 0.3), 96, 0.01, 60)


@broken("overfit")
def language_model_recites_thirty_sentences():
    fit_decoder(Decoder(), optax.adam(0.003), batches(sentences(30), 400, 16))


@broken("overfit")
def equinox_fits_the_noise():
    loss = lambda model, x, y: jnp.mean((jax.vmap(model)(x) - y) ** 2)
    stream = batches(pumps(150, noise=1.2), 700)
    fit_equinox(equinox_mlp(6, 1), loss, optax.adam(0.005), stream, pumps(512, 7, 1.2))


@broken("dead_units")
def nnx_bias_starts_far_below_zero():
    loss = lambda model, x, y: xent(model(x), y)
    fit_nnx(Perceptron(12, 4, bias=-6.0), loss, optax.sgd(0.1), batches(soils(), 250))


@broken("dead_units")
def raw_counts_saturate_tanh():
    x, y = soils()
    stream = batches((2000 + 30 * x, y), 350)
    fit(partial(classify, act=jnp.tanh), dense(12, 32, 4), optax.adam(0.002), stream)


@broken("dead_units", "blow_up", "spike")
def huge_rate_kills_the_rectifiers():
    fit(classify, dense(12, 24, 24, 24, 4), optax.adam(1.0), batches(soils(), 400))


@broken("vanishing_gradients")
def linen_tower_of_sigmoids():
    model = nn.Sequential(
        [*(f for _ in range(12) for f in (nn.Dense(12), nn.sigmoid)), nn.Dense(4)]
    )
    loss, data = lambda p, x, y: xent(model.apply(p, x), y), soils()
    fit(loss, linen_params(model, data[0]), optax.sgd(0.1), batches(data, 300))


@broken("vanishing_gradients")
def deep_network_starts_with_tiny_weights():
    params = dense(6, *[16] * 7, 1, gain=0.04)
    fit(partial(regress, act=jnp.tanh), params, optax.sgd(0.05), batches(pumps(), 300))


@broken("lost_updates")
def weights_are_kept_in_bfloat16():
    params = cast(dense(12, 32, 4), jnp.bfloat16)
    fit(classify, params, optax.adam(1e-4), batches(soils(), 1000))


@broken("recompiles")
def rate_is_a_static_argument():
    @partial(jax.jit, static_argnums=3)
    def step(w, x, y, rate):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        return w - rate * grad, loss

    w = jnp.zeros((6, 1))
    for i, batch in enumerate(batches(pumps(), 22, 512)):
        w, loss = step(w, *batch, 0.1 * 0.98**i)
        mc.log({"loss": loss, "lr": 0.1 * 0.98**i}, i)


@broken("recompiles")
def filtered_batches_have_every_size():
    stream = batches(pumps(), 22, 4096)
    kept = ((x[x[:, 5] > 0], y[x[:, 5] > 0]) for x, y in stream)
    fit(regress, dense(6, 1), optax.sgd(0.1), kept)


@broken("input_bound")
def each_batch_waits_for_slow_storage():
    def load():
        for batch in batches(soils(), 220):
            time.sleep(0.012)
            yield batch

    fit(classify, dense(12, 24, 4), optax.sgd(0.1), load())


@broken("key_reuse")
def dropout_mask_never_changes():
    key = jax.random.key(0)
    stream = ((x, y, key) for x, y in batches(soils(), 350))
    fit(dropout_loss, dense(12, 32, 4), optax.sgd(0.1), stream)


@broken("key_reuse")
def flow_splits_a_key_that_it_never_advances():
    key = jax.random.PRNGKey(3)
    stream = ((x, jax.random.split(key)[1]) for (x,) in batches((spectra(),), 350))
    fit(flow_loss, dense(13, 48, 12, gain=0.7), optax.sgd(0.1), stream)
