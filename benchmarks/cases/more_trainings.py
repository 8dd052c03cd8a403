"""A second set of tiny real trainings, model-labelled.

They were written without sight of the rules, but two rules have since been changed to suit them.
"""

import os
import time
from functools import partial
from itertools import pairwise

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import monitor_client as mc
from benchmarks.cases import broken, healthy
from monitor_client.integrations.optax import monitor

rng = np.random.default_rng
f32 = np.float32

# Data


def points(n, seed=0):
    """Sixteen features, and four scores that depend on them smoothly."""
    teacher = rng(99)
    x = rng(seed).normal(size=(n, 16))
    y = np.tanh(x @ teacher.normal(size=(16, 8)) / 4) @ teacher.normal(size=(8, 4)) / 2
    return f32(x), f32(y)


def classes(n=20_000, seed=0, wrong=0.0):
    x, scores = points(n, seed)
    noise = rng(seed + 50)
    y = np.where(noise.random(n) < wrong, noise.integers(4, size=n), scores.argmax(1))
    return x, np.int32(y)


def values(n=20_000, seed=0, noise=0.1):
    x, y = points(n, seed)
    return x, f32(y + noise * rng(seed + 50).normal(size=y.shape))


def pictures(n=8000, seed=0):
    """A stroke in one of four directions, somewhere on a noisy 6 × 6 torus."""
    r = rng(seed)
    y, start = r.integers(4, size=n), r.integers(6, size=(2, n))
    x, way = r.normal(0, 0.25, (n, 6, 6, 1)), np.array([[0, 1], [1, 0], [1, 1], [1, -1]])[y].T
    for k in range(5):
        x[np.arange(n), *(start + k * way) % 6] += 1
    return f32(x), np.int32(y)


def text(n=8000, seed=0):
    """Each token mostly follows from the one two places before it."""
    r, tokens = rng(seed), rng(seed + 50).integers(12, size=(n, 9))
    for t in range(2, 9):
        tokens[:, t] = np.where(r.random(n) < 0.85, (5 * tokens[:, t - 2] + 1) % 12, tokens[:, t])
    return np.int32(tokens[:, :-1]), np.int32(tokens[:, 1:])


def ratings(n, seed=0):
    users, items = rng(99).normal(size=(2, 60, 3))
    r = rng(seed)
    who, what = pairs = r.integers(60, size=(2, n))
    return np.int32(pairs.T), f32((users[who] * items[what]).sum(1) + r.normal(0, 0.5, n))


def batches(data, steps=600, size=32, seed=0):
    for rows in rng(seed).integers(len(data[0]), size=(steps, size)):
        yield tuple(each[rows] for each in data)


def altered(stream, at, change):
    return (change(*batch) if i in at else batch for i, batch in enumerate(stream))


def slowly(stream, seconds):
    for batch in stream:
        time.sleep(seconds)
        yield batch


# Models in plain JAX


def dense(*sizes, gain=1.4, bias=0.0, dtype=f32, seed=0):
    r = rng(seed + 7)
    return [
        {
            "w": (gain * r.normal(size=(a, b)) / a**0.5).astype(dtype),
            "b": np.full(b, bias).astype(dtype),
        }
        for a, b in pairwise(sizes)
    ]


def mlp(params, x, act=jax.nn.relu):
    for layer in params[:-1]:
        x = act(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(f32), y).mean()


def classify(params, x, y, act=jax.nn.relu):
    return entropy(mlp(params, x.astype(params[0]["w"].dtype), act), y)


def regress(params, x, y, act=jax.nn.relu):
    return jnp.mean((mlp(params, x.astype(params[0]["w"].dtype), act) - y) ** 2)


def with_dropout(params, x, y, key):
    drop = lambda h: jax.nn.relu(h) * jax.random.bernoulli(key, 0.8, h.shape) / 0.8
    return classify(params, x, y, drop)


def factorise(params, pairs, y):
    guess = (params["users"][pairs[:, 0]] * params["items"][pairs[:, 1]]).sum(1)
    return jnp.mean((guess - y) ** 2)


def factors(rank, scale=0.1):
    return dict(zip(["users", "items"], f32(rng(3).normal(0, scale, (2, 60, rank))), strict=True))


def recur(params, tokens, y):
    def cell(h, token):
        h = jnp.tanh(params["embed"][token] + h @ params["loop"])
        return h, h

    _, states = jax.lax.scan(cell, jnp.zeros((len(tokens), 24)), tokens.T)
    return entropy(states @ params["read"], y.T)


def recurrent():
    shapes = {"embed": (12, 24), "loop": (24, 24), "read": (24, 12)}
    return {name: f32(rng(sum(s)).normal(0, 0.15, s)) for name, s in shapes.items()}


def vae(params, x, key):
    mean, log_var = jnp.split(mlp(params["encoder"], x, jnp.tanh), 2, axis=1)
    z = mean + jnp.exp(log_var / 2) * jax.random.normal(key, mean.shape)
    divergence = (mean**2 + jnp.exp(log_var) - log_var - 1).sum(1) / 2
    return jnp.mean(4 * ((mlp(params["decoder"], z, jnp.tanh) - x) ** 2).sum(1) + divergence)


def coders():
    return {"encoder": dense(4, 16, 6, gain=0.7), "decoder": dense(3, 16, 4, gain=0.7, seed=1)}


def small(**options):
    return dense(16, 32, 32, 4, **options)


# Habits of logging


def each(name="loss", every=1):
    def report(i, loss, params):
        if i % every == 0:
            mc.log({name: loss}, i)

    return report


def by_epoch(name, length, **checks):
    """The mean of each epoch, and each check of the weights at its end."""
    seen = []

    def report(i, loss, params):
        seen.append(float(loss))
        if len(seen) == length:
            scores = {key: float(check(params)) for key, check in checks.items()}
            mc.log({name: np.mean(seen), **scores}, i // length)
            seen.clear()

    return report


def validated(loss, held, every=25):
    evaluate = jax.jit(loss)

    def report(i, value, params):
        mc.log({"train": {"loss": value}}, i)
        if i % every == 0:
            mc.log({"val": {"loss": evaluate(params, *held)}}, i)

    return report


def on(loss, held):
    evaluate = jax.jit(loss)
    return lambda params: evaluate(params, *held)


def accuracy(params, x, y):
    return jnp.mean(mlp(params, x).argmax(1) == y)


# Loops


def stepper(loss, optimizer, apply=optax.apply_updates):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return apply(params, updates), state, value

    return step


def fit(loss, params, optimizer, stream, report=None, every=20, start=0, **options):
    """Steps called from Python. ``every=None`` leaves the probe out."""
    step, report = jax.jit(stepper(loss, optimizer, **options)), report or each()
    step = mc.probe(step, every=every) if every else step
    params = jax.device_put(params)
    state = jax.jit(optimizer.init)(params)
    for i, batch in enumerate(stream, start):
        params, state, value = step(params, state, *batch)
        report(i, value, params)
    return params


def scanned(loss, optimizer, stream, name="loss", every=1):
    """A whole training as one function of the first weights."""
    step = mc.probe(stepper(loss, optimizer), every=50)
    data = [np.stack(column) for column in zip(*stream, strict=True)]

    def body(carry, inputs):
        *carry, value = step(*carry, *inputs[1:])
        mc.snapshot(name, value, inputs[0], every=every)
        return tuple(carry), None

    inputs = (np.arange(len(data[0])), *data)
    return lambda params: jax.lax.scan(body, (params, optimizer.init(params)), inputs)[0][0]


def seeds(n=3):
    return jax.tree.map(lambda *ws: np.stack(ws), *[dense(16, 24, 4, seed=s) for s in range(n)])


def keyed(stream, fresh=True):
    key, split = jax.random.key(0), jax.jit(lambda key: tuple(jax.random.split(key)))
    for batch in stream:
        following, own = split(key)
        key = following if fresh else key
        yield *batch, own


def by_hand(rate, steps=500):
    """Gradient descent with no library."""

    @partial(mc.probe, every=25)
    @jax.jit
    def descend(weights, x, y):
        error, slope = jax.value_and_grad(regress)(weights, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, weights, slope), error

    weights = jax.device_put(dense(16, 32, 4))
    for i, batch in enumerate(batches(values(), steps)):
        weights, error = descend(weights, *batch)
        mc.snapshot("mse", error, i)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3), padding="CIRCULAR")(x))
        return nn.Dense(4)(nn.relu(nn.Dense(16)(x.max((1, 2)))))


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(12, 16)(tokens) + self.param("places", nn.initializers.normal(0.3), (8, 16))
        h += nn.SelfAttention(2)(nn.LayerNorm()(h), mask=nn.make_causal_mask(tokens))
        h += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(h))))
        return nn.Dense(12)(h)


def linen(model, optimizer, stream, report):
    @partial(mc.probe, every=25)
    @jax.jit
    def train_step(state, x, y):
        loss = lambda params: entropy(state.apply_fn({"params": params}, x), y)
        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    @jax.jit
    def create(x):
        params = model.init(jax.random.key(0), x)["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    state = create(next(stream)[0])
    for i, batch in enumerate(stream):
        state, value = train_step(state, *batch)
        report(i, value, state.params)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))


def with_nnx(optimizer, update=True):
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @partial(mc.probe, every=20)
    @nnx.jit
    def train_step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: entropy(model(x), y))(model)
        if update:
            optimizer.update(model, grads)
        return loss

    for batch in batches(classes(), 250, 64):
        mc.log({"train_loss": train_step(model, optimizer, *batch)})


def with_equinox(optimizer, width=24, depth=2, act=jax.nn.gelu):
    """An MLP that reconstructs its input."""
    model = eqx.nn.MLP(4, 4, width, depth, act, key=jax.random.key(0))
    state = jax.jit(optimizer.init)(eqx.filter(model, eqx.is_array))

    @partial(mc.probe, every=30)
    @eqx.filter_jit
    def make_step(model, state, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x) ** 2))(
            model
        )
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    for i, batch in enumerate(batches(values()[1:], 400)):
        model, state, loss = make_step(model, state, *batch)
        mc.log({"reconstruction_error": loss.item()}, i)


def with_keras(data, width, epochs, rate):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input((16,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(4)]
    model = keras.Sequential(layers)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    log = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: mc.log(logs, epoch))
    model.fit(*data, 128, epochs, verbose=0, callbacks=[log], validation_data=classes(512, 1))


def move(place, action):
    """A corridor of eight places, which pays for being at its far end."""
    place = jnp.clip(place + 2 * action - 1, 0, 7)
    return place, f32(1) * (place == 7)


def reinforce(rate, sign=1, name="episode_return"):
    optimizer = optax.adam(rate)
    policy = lambda params, place: mlp(params, jax.nn.one_hot(place, 8), jnp.tanh)

    @partial(mc.probe, every=20)
    @jax.jit
    def improve(params, state, starts, key):
        def act(place, noise):
            action = (policy(params, place) + noise).argmax(1)
            following, reward = move(place, action)
            return following, (place, action, reward)

        _, (places, actions, rewards) = jax.lax.scan(
            act, starts, jax.random.gumbel(key, (10, 32, 2))
        )
        returns = rewards.sum(0)

        def surrogate(params):
            logits = policy(params, places)
            surprise = optax.softmax_cross_entropy_with_integer_labels(logits, actions)
            return sign * jnp.mean(surprise * (returns - returns.mean()))

        loss, grads = jax.value_and_grad(surrogate)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss, returns.mean()

    params = jax.device_put(dense(8, 16, 2, gain=0.3))
    state = jax.jit(optimizer.init)(params)
    for i, batch in enumerate(keyed(batches([np.arange(8, dtype=np.int32)], 300))):
        params, state, loss, earned = improve(params, state, *batch)
        mc.log({"policy_loss": loss, name: earned}, i)


def q_learn(discount=0.99, sync=40):
    """Learns from replayed moves, and is scored by an exploring policy that starts far away."""
    optimizer = optax.adam(3e-3)
    q = lambda params, place: mlp(params, jax.nn.one_hot(place, 8))

    @partial(mc.probe, every=50)
    @jax.jit
    def learn(online, target, state, place, action, goes_on):
        following, reward = move(place, action)
        aim = reward + goes_on * discount * q(target, following).max(1)
        error = lambda p: jnp.mean((q(p, place)[jnp.arange(32), action] - aim) ** 2)
        loss, grads = jax.value_and_grad(error)(online)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(online, updates), state, loss

    @jax.jit
    def play(params, dice):
        def act(place, die):
            return move(place, jnp.where(die < 0.2, die < 0.1, q(params, place).argmax(1)))

        return jax.lax.scan(act, jnp.arange(16) % 3, dice)[1].sum(0).mean()

    r = rng(0)
    replay = np.int32(r.integers(8, size=9000)), np.int32(r.integers(2, size=9000))
    online = target = jax.device_put(dense(8, 32, 2, gain=0.5))
    state = jax.jit(optimizer.init)(online)
    for i, batch in enumerate(batches((*replay, f32(r.random(9000) < 0.9)), 800)):
        online, state, loss = learn(online, target, state, *batch)
        target = online if i % sync == 0 else target
        if i % 5 == 0:
            mc.log({"td_loss": loss}, i)
        if i % 10 == 0:
            mc.log({"eval/return": play(online, f32(r.random((14, 16))))}, i)


def gan():
    optimizer = optax.adam(1e-3, b1=0.5)
    judge = lambda params, x: mlp(params, x, jax.nn.leaky_relu)
    forge = lambda params, z: mlp(params, z, jax.nn.leaky_relu)

    @partial(mc.probe, every=50)
    @jax.jit
    def duel(g, d, g_state, d_state, real, key):
        z, plus = jax.random.normal(key, (64, 4)), jax.nn.softplus
        d_loss = lambda d: jnp.mean(plus(-judge(d, real)) + plus(judge(d, forge(g, z))))
        d, d_state, d_value = stepper(d_loss, optimizer)(d, d_state)
        g_loss = lambda g: jnp.mean(plus(-judge(d, forge(g, z))))
        g, g_state, g_value = stepper(g_loss, optimizer)(g, g_state)
        return g, d, g_state, d_state, {"d_loss": d_value, "g_loss": g_value}

    nets = jax.device_put([dense(4, 16, 2, gain=0.7), dense(2, 32, 1, seed=1)])
    carry = [*nets, *map(jax.jit(optimizer.init), nets)]
    real = f32(rng(0).normal([2, -1], 0.5, (20_000, 2)))
    for i, batch in enumerate(keyed(batches([real], 1500, 64))):
        *carry, losses = duel(*carry, *batch)
        if i % 5 == 0:
            mc.log(losses, i)


# Healthy


@healthy
def plain_descent():
    by_hand(0.03)


@healthy
def adamw_with_validation():
    report = validated(classify, classes(1000, 1))
    fit(classify, small(), optax.adamw(2e-3), batches(classes()), report)


@healthy
def accuracy_by_epoch():
    report = by_epoch("xent", 50, test_acc=on(accuracy, classes(1000, 1)))
    fit(classify, small(), optax.sgd(0.02, 0.9), batches(classes(), 750), report)


@healthy
def linen_convnet():
    linen(ConvNet(), optax.adam(5e-3), batches(pictures(), 400), each("train/ce", 5))


@healthy
def language_model_with_warm_up():
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, 100, 400)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    linen(LanguageModel(), optimizer, batches(text(), 400, 16), each("lm_loss"))


@healthy
def nnx_batch_norm_and_dropout():
    with_nnx(optax.adam(5e-3))


@healthy
def equinox_autoencoder():
    with_equinox(optax.adam(3e-3))


@healthy
def keras_fit():
    with_keras(classes(3072), 24, 12, 3e-3)


@healthy
def rnn():
    fit(recur, recurrent(), optax.adam(5e-3), batches(text(), 500), each("nll", 10))


@healthy
def matrix_factorisation():
    report = by_epoch("train_mse", 60, valid_mse=on(factorise, ratings(1000, 1)))
    fit(factorise, factors(4), optax.adam(1e-2), batches(ratings(30_000), 900, 64), report)


@healthy
def variational_autoencoder():
    fit(vae, coders(), optax.adam(3e-3), keyed(batches(values()[1:])), each("neg_elbo", 2))


@healthy
def gan_whose_losses_wander():
    gan()


@healthy
def policy_gradient():
    reinforce(3e-3)


@healthy
def q_learner_whose_loss_rises():
    q_learn()


@healthy
def all_in_a_scan():
    jax.jit(scanned(regress, optax.adam(3e-3), batches(values(), 1000), "objective", 5))(small())


@healthy
def three_seeds():
    jax.jit(jax.vmap(scanned(classify, optax.adam(3e-3), batches(classes(), 400))))(seeds())


@healthy
def frozen_backbone():
    groups = {"body": optax.set_to_zero(), "head": optax.adam(1e-2)}
    optimizer = optax.multi_transform(groups, ["body", "body", "head"])
    fit(classify, dense(16, 48, 48, 4), optimizer, batches(classes()), each("finetune/loss"))


@healthy
def adapter_on_stopped_weights():
    def loss(params, x, y):
        first, last = jax.lax.stop_gradient(params["base"])
        hidden = jax.nn.relu(x @ first["w"] + x @ params["down"] @ params["up"])
        return entropy(hidden @ last["w"], y)

    adapter = {"down": dense(16, 4)[0]["w"], "up": np.zeros((4, 32), f32)}
    fit(loss, {"base": dense(16, 32, 4), **adapter}, optax.adam(5e-3), batches(classes()))


@healthy
def sparse_relus():
    """Each unit is on for few examples, but for some."""
    loss = partial(classify, act=lambda h: jax.nn.relu(h - 2.2))
    fit(loss, dense(16, 96, 4), optax.adam(2e-3), batches(classes(), 500, 64))


@healthy
def warm_restarts():
    cycles = [optax.cosine_decay_schedule(1e-2, 200)] * 4
    optimizer = optax.adam(optax.join_schedules(cycles, [200, 400, 600]))
    fit(regress, small(), optimizer, batches(values(), 800), validated(regress, values(500, 1)))


@healthy
def smaller_last_batch():
    x, y = classes(3000 + 7)
    parts = [np.split(rng(e).permutation(3007), range(60, 3007, 60)) for e in range(10)]
    stream = ((x[rows], y[rows]) for epoch in parts for rows in epoch)
    fit(classify, dense(16, 24, 4), optax.adam(3e-3), stream, every=10)


@healthy
def resumed_when_flat(run):
    data = values(noise=0.3)
    with run() as first:
        params = fit(regress, dense(16, 24, 4), optax.adam(1e-2), batches(data, 900))
    with run(resume=first.id):
        fit(regress, params, optax.adam(1e-4), batches(data, 400, seed=1), start=900)


@healthy
def noisy_batches_of_two():
    fit(classify, dense(16, 24, 4), optax.adam(2e-3), batches(classes(wrong=0.1), 2000, 2))


@healthy
def heavy_tailed_targets():
    x, y = points(20_000)
    data = x, f32(y + 0.2 * rng(4).standard_t(2.5, y.shape))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))
    fit(regress, small(), optimizer, batches(data, 800), each("cost"))


@healthy
def gradient_accumulation():
    optimizer = optax.MultiSteps(optax.adam(5e-3), 4)
    fit(classify, dense(16, 32, 4), optimizer, batches(classes(), 1000, 8))


@healthy
def bfloat16_with_master_weights():
    loss = lambda p, x, y: classify(jax.tree.map(lambda w: w.astype(jnp.bfloat16), p), x, y)
    fit(loss, small(), optax.adam(1e-3), batches(classes()), each("loss", 10))


@healthy
def one_key_folded_with_the_step():
    loss = lambda p, x, y, key, i: with_dropout(p, x, y, jax.random.fold_in(key, i))
    key = jax.random.key(0)
    stream = ((*batch, key, i) for i, batch in enumerate(batches(classes())))
    fit(loss, dense(16, 48, 4), optax.adam(3e-3), stream)


@healthy
def deep_residual_from_zero():
    def loss(params, x, y):
        for inner, outer in params["blocks"]:
            x += mlp([inner, outer], x, jax.nn.silu)
        return entropy(mlp(params["head"], x), y)

    blocks = [dense(16, 16, seed=s) + dense(16, 16, gain=0) for s in range(4)]
    fit(loss, {"blocks": blocks, "head": dense(16, 4)}, optax.sgd(0.05), batches(classes()))


@healthy
def optax_monitor_only():
    optimizer = monitor(optax.rmsprop(1e-3), every=50)
    fit(regress, small(), optimizer, batches(values()), each("train_loss", 10), every=None)


@healthy
def likelihood_that_goes_negative():
    def loss(params, x, y):
        mean, log_scale = jnp.split(mlp(params, x, jnp.tanh), 2, axis=1)
        return jnp.mean(((y - mean) * jnp.exp(-log_scale)) ** 2 / 2 + log_scale)

    fit(loss, dense(16, 32, 8, gain=0.7), optax.adam(3e-3), batches(values(), 800), each("nll"))


@healthy
def score_with_a_goal():
    mc.describe("hits", goal="max")
    report = by_epoch("J", 30, hits=on(accuracy, classes(500, 1)))
    fit(classify, dense(16, 32, 4), optax.lion(5e-4), batches(classes()), report)


@healthy
def full_batch_to_convergence():
    x = f32(np.linspace(-2, 2, 64)[:, None])
    loss, stream = partial(regress, act=jnp.tanh), [(x, np.sin(2 * x))] * 1500
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 1500))
    fit(loss, dense(1, 16, 1), optimizer, stream, each("residual", 5), every=100)


# Broken


@broken("non_finite", "blow_up")
def descent_that_diverges():
    by_hand(1.5, 200)


@broken("not_learning")
def descent_far_too_slow():
    by_hand(1e-7)


@broken("blow_up", "not_learning", "dead_units")
def adam_far_too_fast():
    fit(classify, small(), optax.adam(1.0), batches(classes()), each("train/loss"))


@broken("blow_up", "not_learning")
def gradient_ascent():
    subtract = lambda params, updates: jax.tree.map(jnp.subtract, params, updates)
    fit(classify, small(), optax.adam(1e-3), batches(classes(), 400), apply=subtract)


@broken("not_learning")
def convnet_on_shuffled_labels():
    x, y = pictures(30_000)
    linen(ConvNet(), optax.adam(1e-3), batches((x, rng(1).permutation(y)), 400), each("ce"))


@broken("not_learning")
def nnx_update_forgotten():
    with_nnx(optax.adam(5e-3), update=False)


@broken("not_learning", "vanishing_gradients")
def gradient_stopped_at_the_logits():
    loss = lambda params, x, y: entropy(jax.lax.stop_gradient(mlp(params, x)), y)
    report = by_epoch("train_loss", 40, val_loss=on(loss, classes(500, 1)))
    fit(loss, small(), optax.adamw(1e-3), batches(classes()), report)


@broken("not_learning")
def language_model_whose_warm_up_never_ends():
    optimizer = optax.adam(optax.linear_schedule(0, 3e-3, 10**7))
    linen(LanguageModel(), optimizer, batches(text(), 300, 16), each("lm_loss", 2))


@broken("not_learning", "vanishing_gradients")
def factors_that_start_at_zero():
    fit(factorise, factors(4, 0), optax.adam(1e-2), batches(ratings(30_000), 500, 64), each("mse"))


@broken("dead_units")
def relus_killed_by_their_bias():
    params = small()
    params[1]["b"] -= 10
    fit(classify, params, optax.adam(1e-3), batches(classes()))


@broken("dead_units")
def most_relus_dead_but_learning():
    params = dense(16, 64, 4)
    params[0]["b"][5:] = -12
    fit(classify, params, optax.adam(3e-3), batches(classes()), each("loss", 5))


@broken("dead_units", "vanishing_gradients")
def tanh_saturated_by_raw_inputs():
    x, y = classes()
    stream = batches((20 * x + 1000, y))
    fit(partial(classify, act=jnp.tanh), dense(16, 32, 4), optax.sgd(1e-2), stream)


@broken("vanishing_gradients")
def deep_sigmoids():
    loss = partial(classify, act=jax.nn.sigmoid)
    fit(loss, dense(*[16] * 11, 4, gain=0.7), optax.sgd(0.05), batches(classes(), 400))


@broken("vanishing_gradients", "not_learning")
def deep_tanh_with_tiny_weights():
    loss = partial(regress, act=jnp.tanh)
    fit(loss, dense(*[16] * 8, 4, gain=0.04), optax.sgd(0.02), batches(values(), 400), each("mse"))


@broken("vanishing_gradients")
def equinox_deep_sigmoids():
    with_equinox(optax.sgd(0.05), 12, 9, jax.nn.sigmoid)


@broken("lost_updates")
def bfloat16_weights():
    fit(classify, small(dtype=jnp.bfloat16), optax.sgd(3e-4), batches(classes()))


@broken("lost_updates")
def float16_weights():
    params = dense(16, 32, 4, bias=0.1, dtype=np.float16)
    fit(regress, params, optax.sgd(2e-5), batches(values()), each("l2", 4))


@broken("overfit")
def memorised_noisy_labels():
    stream, held = batches(classes(200, wrong=0.25), 1000), classes(1000, 1, wrong=0.25)
    fit(classify, dense(16, 64, 64, 4), optax.adam(2e-3), stream, validated(classify, held, 20))


@broken("overfit")
def keras_on_too_little_data():
    with_keras(classes(128, wrong=0.3), 128, 80, 1e-2)


@broken("overfit")
def factors_of_too_high_a_rank():
    x, y = ratings(2200)
    noisy = x, f32(y + rng(5).normal(0, 0.8, len(y)))
    report = by_epoch("train_mse", 30, heldout_mse=on(factorise, ratings(1000, 1)))
    fit(factorise, factors(16), optax.adam(1e-2), batches(noisy, 1500, 64), report)


@broken("spike")
def poisoned_batches():
    stream = altered(batches(values(), 900), range(500, 503), lambda x, y: (x, 40 * y))
    fit(regress, small(), optax.adam(3e-3), stream)


@broken("spike", "blow_up")
def rnn_with_a_burst_of_high_rate():
    schedule = lambda i: jnp.where((i >= 400) & (i < 404), 0.6, 5e-3)
    fit(recur, recurrent(), optax.adam(schedule), batches(text(), 1000), each("nll"))


@broken("non_finite")
def missing_value_in_a_batch():
    stream = altered(batches(values(), 400), [260], lambda x, y: (np.where(x > 2, np.nan, x), y))
    fit(regress, small(), optax.adam(2e-3), stream, by_epoch("epoch_loss", 20))


@broken("non_finite")
def norm_of_a_zero_bias():
    loss = lambda p, x, y: classify(p, x, y) + 1e-3 * jnp.linalg.norm(p[0]["b"])
    jax.jit(scanned(loss, optax.adam(1e-3), batches(classes(), 200)))(dense(16, 32, 4))


@broken("blow_up", "non_finite")
def schedule_that_grows():
    optimizer = optax.sgd(optax.exponential_decay(0.02, 100, 3.0))
    loss = partial(regress, act=jnp.tanh)
    jax.jit(scanned(loss, optimizer, batches(values(), 520), "train_mse"))(dense(16, 32, 4))


@broken("not_learning")
def seeds_whose_rate_is_nothing():
    jax.jit(jax.vmap(scanned(classify, optax.adam(3e-8), batches(classes(), 400))))(seeds())


@broken("recompiles")
def batch_of_a_new_size_each_time():
    stream = ((x[: 20 + i], y[: 20 + i]) for i, (x, y) in enumerate(batches(values(), 25, 64)))
    fit(regress, dense(16, 4), optax.sgd(0.3), stream, every=None)


@broken("recompiles")
def rate_as_a_static_argument():
    @partial(jax.jit, static_argnames="rate")
    def update(w, x, y, rate):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        return w - rate * grad, loss

    w = jnp.zeros((16, 4))
    for i, batch in enumerate(batches(values(), 300)):
        w, loss = update(w, *batch, rate=0.05 * 0.95 ** (i // 10))
        mc.log({"loss": loss}, i)


@broken("input_bound")
def slow_loader():
    fit(classify, small(), optax.adam(3e-3), slowly(batches(classes(), 200), 0.02))


@broken("key_reuse")
def one_dropout_mask():
    fit(with_dropout, dense(16, 48, 4), optax.adam(3e-3), keyed(batches(classes()), fresh=False))


@broken("key_reuse")
def vae_with_one_raw_key():
    key = jax.random.PRNGKey(0)
    stream = ((*batch, key) for batch in batches(values()[1:]))
    fit(vae, coders(), optax.adam(3e-3), stream, each("neg_elbo", 2))


@broken("not_learning")
def policy_gradient_with_the_wrong_sign():
    reinforce(3e-3, sign=-1)


@broken("not_learning")
def policy_gradient_far_too_slow():
    reinforce(1e-7, name="mean_reward")


@broken("blow_up", "non_finite")
def q_values_that_run_away():
    q_learn(discount=1.5, sync=1)
