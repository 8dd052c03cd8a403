"""A third set of trainings, written without sight of the rules. One has since been changed for it.

The cases are model-labelled. Each label was checked against the training's own curves and weights,
with recording turned off. All data is synthetic and seeded.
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
from benchmarks.cases import broken, healthy

rng = np.random.default_rng
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

# Data


def normal(source, *shape, scale=1.0):
    return (scale * source.standard_normal(shape)).astype(np.float32)


def blobs(n=8192, seed=0, blur=1.0):
    """Four classes of three clusters each, in 16 dimensions."""
    source = rng(seed)
    cluster = source.integers(12, size=n, dtype=np.int32)
    x = normal(rng(99), 12, 16)[cluster] + normal(source, n, 16, scale=blur)
    return x / np.float32(np.hypot(1, blur)), cluster % 4


def surface(n=8192, seed=0, noise=0.1):
    source = rng(seed)
    x = normal(source, n, 6)
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + 0.7 * x[:, 3]
    return x, (y + normal(source, n, scale=noise))[:, None]


def stripes(n, seed=0):
    """Noisy 6 × 6 pictures of waves in one of four directions."""
    source = rng(seed)
    label = source.integers(4, size=n, dtype=np.int32)
    angle, (row, column) = label[:, None, None] * np.pi / 4, np.mgrid[:6, :6]
    wave = 1.5 * (row * np.cos(angle) + column * np.sin(angle)) + 3 * normal(source, n, 1, 1)
    return (np.sin(wave).astype(np.float32) + normal(source, n, 6, 6))[..., None], label


def text(n, seed=0, length=13):
    """Lines from a Markov chain over 20 tokens, each of which has three successors."""
    source, successors = rng(seed), rng(98).integers(20, size=(20, 3))
    tokens = [source.integers(20, size=n)]
    for _ in range(length - 1):
        tokens.append(successors[tokens[-1], source.integers(3, size=n)])
    return (np.stack(tokens, 1).astype(np.int32),)


def batches(data, size=32, seed=0):
    source = rng(seed)
    while True:
        chosen = source.integers(len(data[0]), size=size)
        yield tuple(each[chosen] for each in data)


def keys(n):
    return iter(np.asarray(jax.random.split(jax.random.PRNGKey(0), n)))


# Models and losses


def layers(*sizes, gain=1.4, bias=0.0, seed=0):
    source = rng(seed)
    return [
        {"w": normal(source, m, n, scale=gain / m**0.5), "b": np.full(n, bias, np.float32)}
        for m, n in itertools.pairwise(sizes)
    ]


def mlp(params, x, activation=jax.nn.relu):
    for layer in params[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def classify(params, batch, model=mlp):
    return cross_entropy(model(params, batch[0]).astype(jnp.float32), batch[1]).mean()


def regress(params, batch, model=mlp):
    return jnp.mean((model(params, batch[0]) - batch[1]) ** 2)


def cast(tree, dtype):
    return jax.tree.map(lambda each: each.astype(dtype), tree)


tanh_mlp = partial(mlp, activation=jnp.tanh)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(20, 24)(tokens) + nn.Embed(12, 24)(jnp.arange(tokens.shape[1]))
        h += nn.SelfAttention(2)(nn.LayerNorm()(h), mask=nn.make_causal_mask(tokens))
        h += nn.Dense(24)(nn.gelu(nn.Dense(48)(nn.LayerNorm()(h))))
        return nn.Dense(20)(nn.LayerNorm()(h))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3), padding="VALID")(x))
        return nn.Dense(4)(nn.relu(nn.Dense(16)(x.reshape(len(x), -1))))


class Normalised(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(16, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))


# Loops


def stepper(loss, optimizer):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def fit(params, loss, optimizer, stream, steps=600, *, name="loss", thin=1, every=50, val=None):
    """From Python. ``val`` is a name and a batch. With ``every=None`` there is no probe."""
    step, evaluate = jax.jit(stepper(loss, optimizer)), jax.jit(loss)
    step = mc.probe(step, every=every) if every else step
    params, state = jax.device_put((params, jax.jit(optimizer.init)(params)))
    for i, batch in zip(range(steps), stream, strict=False):
        params, state, value = step(params, state, batch)
        if i % thin == 0:
            mc.log({name: value}, i)
        if val and i % 40 == 0:
            mc.log({val[0]: evaluate(params, val[1])}, i)


def scanned(params, loss, optimizer, draw, steps=600, *, name="loss", thin=1, seed=0):
    """Inside ``scan``. ``draw`` makes a batch from a key."""
    step = mc.probe(stepper(loss, optimizer), every=40)

    def body(carry, i):
        *carry, value = step(*carry, draw(jax.random.fold_in(jax.random.key(seed), i)))
        mc.snapshot(name, value, i, every=thin)
        return carry, None

    loop = lambda params: jax.lax.scan(body, [params, optimizer.init(params)], jnp.arange(steps))
    return jax.jit(loop)(params)


def drawn(data, size=32):
    def draw(key):
        chosen = jax.random.randint(key, (size,), 0, len(data[0]))
        return tuple(jnp.asarray(each)[chosen] for each in data)

    return draw


def language_model(lines, optimizer, steps):
    model = Transformer()
    params = jax.jit(model.init)(jax.random.key(0, impl="rbg"), lines[0][:1, :-1])
    loss = lambda p, b: cross_entropy(model.apply(p, b[0][:, :-1]), b[0][:, 1:]).mean()
    val = ("eval/nll", text(128, seed=1))
    fit(params, loss, optimizer, batches(lines, 8), steps, name="train/nll", thin=5, val=val)


def nnx_classifier(optimizer, stream):
    model = Normalised(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @partial(mc.probe, every=25)
    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda m: cross_entropy(m(x), y).mean())(model)
        optimizer.update(model, grads)
        return loss

    for x, y in itertools.islice(stream, 300):
        mc.log({"train": {"ce": step(model, optimizer, x, y)}})


def equinox_regressor(optimizer, dropout_keys, broadcast=False):
    model = eqx.nn.MLP(6, 1, 32, 2, activation=jax.nn.silu, key=jax.random.key(0))
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @partial(mc.probe, every=60)
    @eqx.filter_jit
    def step(model, state, x, y, key):
        def loss(model):
            guess = jax.vmap(model)(eqx.nn.Dropout(0.03)(x, key=key))
            return jnp.mean((guess - (y[:, 0] if broadcast else y)) ** 2)

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, value

    for i, (x, y) in zip(range(600), batches(surface(), 64), strict=False):
        model, state, value = step(model, state, x, y, next(dropout_keys))
        mc.snapshot("mse", value, i, every=2)


def keras_classifier(data, val, width, epochs, rate):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((16,)), dense(width, "relu"), dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    log = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: mc.log(logs, epoch))
    model.fit(*data, 64, epochs, verbose=0, callbacks=[log], validation_data=val)


def flow_matching(noise_keys):
    def loss(params, batch):
        x, (first, second) = batch[0], jax.random.split(batch[1])
        t, noise = jax.random.uniform(first, (len(x), 1)), jax.random.normal(second, x.shape)
        velocity = mlp(params, jnp.hstack([t * x + (1 - t) * noise, t]), jax.nn.silu)
        return jnp.mean((velocity - (x - noise)) ** 2)

    stream = zip((x for x, _ in batches(blobs(blur=0.2))), noise_keys, strict=False)
    fit(layers(17, 64, 16), loss, optax.adam(2e-3), stream, 800, name="fm_loss", every=100)


def reinforce(weigh):
    """A point is steered to the origin. ``weigh`` makes the weights of the actions from returns."""
    optimizer, params = optax.adam(4e-3), layers(1, 16, 3, gain=0.3)

    def loss(params, key):
        def act(x, key):
            logits = tanh_mlp(params, x[:, None])
            action = jax.random.categorical(key, logits)
            x += 0.2 * (action - 1)
            return x, (-cross_entropy(logits, action), jnp.exp(-4 * x**2))

        each = jax.random.split(key, 13)
        start = jax.random.uniform(each[0], (16,), minval=-1.5, maxval=1.5)
        _, (log_p, reward) = jax.lax.scan(act, start, each[1:])
        to_go = jnp.cumsum(reward[::-1], 0)[::-1]
        return -jnp.mean(log_p * weigh(to_go)), to_go[0].mean()

    @partial(mc.probe, every=30)
    @jax.jit
    def step(params, state, key):
        (value, score), grads = jax.value_and_grad(loss, has_aux=True)(params, key)
        updates, state = optimizer.update(grads, state)
        logs = {"policy_loss": value, "episode_return": score}
        return optax.apply_updates(params, updates), state, logs

    state = optimizer.init(params)
    for i, key in enumerate(keys(400)):
        params, state, logs = step(params, state, key)
        mc.log(logs, i)


def q_learning(discount, sync):
    """A corridor of 12 cells, whose last pays at each step. Scored by greedy walks from each."""
    cells, optimizer = np.eye(12, dtype=np.float32), optax.adam(3e-3)
    move = lambda cell, action: np.clip(cell + 2 * action - 1, 0, 11)

    def loss(params, batch):
        target, before, action, reward, after = batch
        q = jnp.take_along_axis(mlp(params, before), action[:, None], 1)[:, 0]
        return jnp.mean((q - reward - discount * mlp(target, after).max(1)) ** 2)

    step, values = mc.probe(jax.jit(stepper(loss, optimizer))), jax.jit(mlp)
    target = params = jax.device_put(layers(12, 32, 2, gain=0.3, seed=1))
    state, source = optimizer.init(params), rng(0)
    for i in range(1000):
        if i % 20 == 0:
            q, cell, score = np.asarray(values(params, cells)), np.arange(12), 0.0
            for _ in range(20):
                cell = move(cell, q[cell].argmax(1))
                score += np.mean(cell == 11)
            mc.log({"eval/return": score, "q_mean": q.mean()}, i)
        cell, action = source.integers(12, size=32), source.integers(2, size=32)
        after, target = move(cell, action), params if i % sync == 0 else target
        batch = (target, cells[cell], action, np.float32(after == 11), cells[after])
        params, state, value = step(params, state, batch)
        if i % 4 == 0:
            mc.log({"td_loss": value}, i)


# Healthy


@healthy
def sgd_by_hand():
    @partial(mc.probe, every=20)
    @jax.jit
    def step(params, batch):
        loss, grads = jax.value_and_grad(classify)(params, batch)
        return jax.tree.map(lambda w, g: w - 0.05 * g, params, grads), loss

    params = layers(16, 32, 4)
    for i, batch in zip(range(700), batches(blobs()), strict=False):
        params, loss = step(params, batch)
        mc.snapshot("J", loss, i)


@healthy
def convnet_with_a_smaller_last_batch():
    model, optimizer, (x, y), val = ConvNet(), optax.adam(2e-3), stripes(2053), stripes(400, 1)
    params = jax.jit(model.init)(jax.random.key(0, impl="rbg"), x[:1])
    loss = jax.jit(partial(classify, model=model.apply))
    step, state = mc.probe(jax.jit(stepper(loss, optimizer)), every=30), optimizer.init(params)
    for epoch in range(10):
        losses = []
        for chosen in np.split(rng(epoch).permutation(len(x)), range(64, len(x), 64)):
            params, state, value = step(params, state, (x[chosen], y[chosen]))
            losses.append(float(value))
        mc.log({"train_loss": np.mean(losses), "valid_loss": loss(params, val)}, epoch)


@healthy
def nnx_with_batch_norm_and_dropout():
    nnx_classifier(optax.adamw(3e-3), batches(blobs()))


@healthy
def equinox_with_fresh_keys():
    equinox_regressor(optax.adam(3e-3), keys(600))


@healthy
def keras_fit():
    keras_classifier(blobs(1536), blobs(256, 1), width=24, epochs=14, rate=2e-3)


@healthy
def language_model_with_warm_up_and_decay():
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, 50, 500)
    language_model(text(8192), optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate)), 500)


@healthy
def backbone_frozen_on_purpose():
    parts = {"frozen": optax.set_to_zero(), "tuned": optax.adam(5e-3)}
    optimizer = optax.multi_transform(parts, ["frozen", "frozen", "tuned"])
    fit(layers(16, 64, 64, 4), classify, optimizer, batches(blobs()), val=("val", blobs(512, 1)))


@healthy
def low_rank_adapters_on_bfloat16_weights():
    def model(params, x):
        base = cast(jax.lax.stop_gradient(params["base"]), jnp.float32)
        pairs = zip(base, params["lora"], strict=True)
        return mlp([{"w": own["w"] + a @ b, "b": own["b"]} for own, (a, b) in pairs], x)

    shapes = [(16, 32), (32, 4)]
    lora = [(normal(rng(m), m, 4, scale=0.2), np.zeros((4, n), np.float32)) for m, n in shapes]
    params = {"base": cast(layers(16, 32, 4), jnp.bfloat16), "lora": lora}
    fit(params, partial(classify, model=model), optax.adam(4e-3), batches(blobs()), thin=10)


@healthy
def sparse_autoencoder():
    def loss(params, batch):
        code = jax.nn.relu(batch[0] @ params[0]["w"] + params[0]["b"])
        decoder = params[1]["w"] / jnp.linalg.norm(params[1]["w"], axis=1, keepdims=True)
        return jnp.mean(jnp.sum((code @ decoder - batch[0]) ** 2, 1) + 0.4 * code.sum(1))

    x = np.float32(rng(0).random((8192, 48)) < 0.04) @ normal(rng(1), 48, 24, scale=0.3)
    fit(layers(24, 48, 24), loss, optax.adam(4e-3), batches((x,), 64), 1000, name="objective")


@healthy
def warm_restarts():
    rate = optax.join_schedules([optax.cosine_decay_schedule(0.03, 250)] * 4, [250, 500, 750])
    loss, optimizer = partial(regress, model=tanh_mlp), optax.sgd(rate, momentum=0.9)
    scanned(layers(6, 32, 32, 1, gain=1), loss, optimizer, drawn(surface(), 64), 1000, thin=2)


@healthy
def long_warm_up():
    optimizer = optax.adam(optax.linear_schedule(0, 3e-3, 400))
    fit(layers(16, 32, 4, gain=0.5), classify, optimizer, batches(blobs()), 900, name="xent")


@healthy
def resumed_after_it_converged(run):
    params, stream, resume = layers(16, 24, 4), batches(blobs(32768, blur=1.4), 64), None
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 600, alpha=0.02))
    step, state = mc.probe(jax.jit(stepper(classify, optimizer))), optimizer.init(params)
    for steps in (range(700), range(700, 1400)):
        with run(resume=resume) as attempt:
            for i in steps:
                params, state, loss = step(params, state, next(stream))
                if i % 5 == 0:
                    mc.log({"loss": loss}, i)
        resume = attempt.id


@healthy
def two_examples_a_batch():
    fit(layers(16, 32, 4), classify, optax.adam(2e-3), batches(blobs(), 2), 1500, every=100)


@healthy
def policy_gradient():
    reinforce(lambda to_go: to_go - to_go.mean(1, keepdims=True))


@healthy
def q_learner_whose_loss_does_not_fall():
    q_learning(discount=0.97, sync=40)


@healthy
def gan():
    optimizer, softplus = optax.adam(1e-3, b1=0.5), jax.nn.softplus
    net = partial(mlp, activation=partial(jax.nn.leaky_relu, negative_slope=0.2))
    critic_step = stepper(
        lambda d, b: jnp.mean(softplus(-net(d, b[0])) + softplus(net(d, b[1]))), optimizer
    )
    maker_step = stepper(lambda g, b: softplus(-net(b[0], net(g, b[1]))).mean(), optimizer)

    @mc.probe
    @jax.jit
    def step(g, d, g_state, d_state, real, z):
        fake = net(g, z)
        d, d_state, d_loss = critic_step(d, d_state, (real, fake))
        g, g_state, g_loss = maker_step(g, g_state, (d, z))
        gap = jnp.abs(fake.mean(0) - real.mean(0)) + jnp.abs(fake.std(0) - real.std(0))
        return g, d, g_state, d_state, {"d_loss": d_loss, "g_loss": g_loss, "moment_gap": gap.sum()}

    g, d, source = layers(4, 32, 2, gain=0.5), layers(2, 32, 1, seed=1), rng(0)
    carry = g, d, optimizer.init(g), optimizer.init(d)
    for i in range(1500):
        *carry, logs = step(*carry, 2 + normal(source, 64, 2, scale=0.6), normal(source, 64, 4))
        if i % 10 == 0:
            mc.log(logs, i)


@healthy
def gradient_accumulation():
    optimizer = optax.MultiSteps(optax.adam(6e-3), 8)
    fit(layers(16, 32, 4), classify, optimizer, batches(blobs(), 8), 1200, every=40, thin=3)


@healthy
def bfloat16_with_float32_weights():
    model = lambda params, x: mlp(*cast((params, x), jnp.bfloat16))
    loss, val = partial(classify, model=model), ("test/loss", blobs(512, 1))
    fit(layers(16, 32, 32, 4), loss, optax.adam(1e-3), batches(blobs()), name="train/loss", val=val)


@healthy
def float16_with_dynamic_loss_scaling():
    loss = partial(classify, model=lambda params, x: mlp(*cast((params, x), jnp.float16)))

    @partial(mc.probe, every=25)
    @jax.jit
    def step(params, scale, batch):
        value, grads = jax.value_and_grad(lambda p: scale * loss(p, batch))(params)
        finite = jnp.isfinite(optax.tree.norm(grads))
        descend = lambda w, g: jnp.where(finite, w - 0.05 * g / scale, w)
        return jax.tree.map(descend, params, grads), finite, value / scale

    params, scale = layers(16, 32, 4), 2.0**15
    for i, batch in zip(range(700), batches(blobs()), strict=False):
        params, finite, value = step(params, scale, batch)
        scale *= 0.5 if not finite else 2 if i % 100 == 99 else 1
        mc.log({"loss": value, "loss_scale": scale}, i)


@healthy
def four_seeds_under_vmap():
    params = jax.tree.map(lambda *w: np.stack(w), *(layers(16, 24, 4, seed=s) for s in range(4)))
    one = lambda p, s: scanned(p, classify, optax.adam(3e-3), drawn(blobs()), 400, thin=4, seed=s)
    jax.vmap(one)(params, np.arange(4))


@healthy
def vae_whose_kl_weight_grows():
    def loss(params, batch):
        x, noise, beta = batch
        mean, log_variance = jnp.split(tanh_mlp(params["encoder"], x), 2, 1)
        decoded = tanh_mlp(params["decoder"], mean + jnp.exp(log_variance / 2) * noise)
        kl = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance, 1) / 2
        return jnp.mean(2 * jnp.sum((decoded - x) ** 2, 1) + beta * kl)

    params, source = {"encoder": layers(16, 32, 8, gain=1), "decoder": layers(4, 32, 16)}, rng(1)
    data = enumerate(batches(blobs(blur=0.3)))
    stream = ((x, normal(source, 32, 4), min(i / 700, 1.0)) for i, (x, _) in data)
    fit(params, loss, optax.adam(5e-3), stream, 1000, name="neg_elbo", thin=5)


@healthy
def matrix_factorisation():
    source = rng(0)
    user, item = source.integers(200, size=30000), source.integers(100, size=30000)
    stars = np.sum(normal(source, 200, 3)[user] * normal(source, 100, 3)[item], 1)
    data = user, item, stars + normal(source, 30000, scale=0.3)
    params = {"users": normal(source, 200, 6, scale=0.1), "items": normal(source, 100, 6) / 10}
    loss = lambda p, b: (
        jnp.mean((jnp.sum(p["users"][b[0]] * p["items"][b[1]], 1) - b[2]) ** 2) ** 0.5
    )
    stream, val = batches([each[1000:] for each in data], 64), [each[:1000] for each in data]
    fit(params, loss, optax.adam(0.015), stream, 1000, name="rmse", thin=5, val=("val_rmse", val))


@healthy
def recurrent_net_with_three_length_buckets():
    def loss(params, batch):
        def cell(h, token):
            h = jnp.tanh(params["embedding"][token] + mlp(params["cell"], h))
            return h, mlp(params["head"], h)

        _, logits = jax.lax.scan(cell, jnp.zeros((16, 24)), batch.T[:-1])
        return cross_entropy(logits, batch.T[1:]).mean()

    params = {"cell": layers(24, 24, gain=0.5), "head": layers(24, 20, gain=1)}
    params["embedding"] = normal(rng(2), 20, 24, scale=0.3)
    lengths = rng(0).choice([5, 9, 13], 500)
    stream = (lines[:, :n] for (lines,), n in zip(batches(text(4096), 16), lengths, strict=False))
    fit(params, loss, optax.rmsprop(2e-3), stream, 500, name="nll")


@healthy
def residual_branches_that_start_at_zero():
    def model(params, x):
        add = lambda h, block: (h + block["gate"] * mlp(block["branch"], h), None)
        return mlp(params["head"], jax.lax.scan(add, x, params["blocks"])[0])

    blocks = [{"gate": np.float32(0), "branch": layers(16, 24, 16, seed=s)} for s in range(8)]
    params = {"blocks": jax.tree.map(lambda *w: np.stack(w), *blocks), "head": layers(16, 4)}
    fit(params, partial(classify, model=model), optax.adam(1e-3), batches(blobs()), 500, thin=2)


@healthy
def physics_informed_net():
    def loss(params, t):
        u = lambda t: tanh_mlp(params, t[None])[0]
        residual = jax.vmap(lambda t: jax.grad(u)(t) + u(t) - jnp.cos(3 * t))(t)
        return jnp.mean(residual**2) + (u(jnp.zeros(())) - 1) ** 2

    optimizer = optax.adam(optax.exponential_decay(1e-2, 400, 0.3))
    draw = lambda key: 2 * jax.random.uniform(key, (32,))
    scanned(layers(1, 16, 16, 1), loss, optimizer, draw, 1200, name="residual", thin=10)


@healthy
def likelihood_that_crosses_zero():
    def loss(params, batch):
        mean, log_scale = jnp.split(mlp(params, batch[0], jax.nn.gelu), 2, 1)
        return jnp.mean(log_scale + ((batch[1] - mean) * jnp.exp(-log_scale)) ** 2 / 2)

    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(3e-3))
    params, stream = layers(6, 32, 32, 2, gain=0.7), batches(surface(), 64)
    fit(params, loss, optimizer, stream, 900, name="gaussian_nll", every=None)


@healthy
def curriculum_from_clean_to_noisy():
    stages = (itertools.islice(batches(blobs(blur=b), 64), 250) for b in (0.7, 0.9, 1.1, 1.3))
    stream, val = itertools.chain.from_iterable(stages), ("val_loss", blobs(1024, 1, blur=1.3))
    fit(layers(16, 32, 4), classify, optax.adam(1e-3), stream, 1000, thin=4, val=val)


@healthy
def least_squares_down_to_rounding():
    x = normal(rng(0), 128, 10)
    stream = itertools.repeat((x, x @ normal(rng(1), 10, 1) + 0.5))
    fit(layers(10, 1), regress, optax.sgd(0.05), stream, 500, name="error")


@healthy
def flow_matching_with_a_high_floor():
    flow_matching(keys(800))


@healthy
def contrastive_with_its_own_goal():
    def agreement(params, batch):
        a, b = (mlp(params, view, jax.nn.elu) for view in batch)
        a, b = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (a, b))
        return -cross_entropy(8 * a @ b.T, jnp.arange(len(a))).mean()

    mc.describe("agreement", goal="max")
    x, nuisance = blobs()[0], np.float32(np.arange(16) >= 8) + 0.2
    views = [x + nuisance * normal(rng(seed), *x.shape) for seed in (1, 2)]
    optimizer = optax.chain(optax.scale(-1), optax.lion(5e-4))
    fit(layers(16, 32, 8), agreement, optimizer, batches(views), name="agreement", thin=3)


# Broken


@broken("non_finite", "blow_up")
def rate_far_too_high():
    loss = partial(regress, model=partial(mlp, activation=jax.nn.leaky_relu))
    fit(layers(6, 32, 32, 1), loss, optax.sgd(0.6), batches(surface()), 300)


@broken("not_learning", "lost_updates")
def rate_far_too_low():
    val = ("val_loss", blobs(512, 1))
    fit(layers(16, 32, 4), classify, optax.sgd(1e-6), batches(blobs()), thin=5, val=val)


@broken("blow_up", "not_learning")
def climbs_the_gradient():
    nnx_classifier(optax.chain(optax.scale_by_adam(), optax.scale(2e-3)), batches(blobs()))


@broken("not_learning")
def labels_shuffled_apart_from_the_pictures():
    model, data = ConvNet(), stripes(16384)
    params = jax.jit(model.init)(jax.random.key(0, impl="rbg"), data[0][:1])
    pairs = zip(batches(data, seed=0), batches(data, seed=1), strict=True)
    stream = ((x, y) for (x, _), (_, y) in pairs)
    fit(params, partial(classify, model=model.apply), optax.adam(1e-3), stream, 500, name="ce")


@broken("not_learning")
def new_weights_thrown_away():
    optimizer, params = optax.adam(3e-3), layers(16, 32, 4)
    step, state = mc.probe(jax.jit(stepper(classify, optimizer)), every=50), optimizer.init(params)
    for batch in itertools.islice(batches(blobs()), 500):
        _, state, loss = step(params, state, batch)
        mc.log({"training loss": float(loss)})


@broken("not_learning", "vanishing_gradients")
def rounding_cuts_the_gradient():
    loss = partial(regress, model=lambda params, x: jnp.round(16 * mlp(params, x)) / 16)
    scanned(layers(6, 32, 1), loss, optax.adam(3e-3), drawn(surface()), name="quantised_mse")


@broken("dead_units")
def relus_born_dead():
    params = layers(16, 32, 32, 4)
    params[1]["b"] -= 10
    fit(params, classify, optax.adam(2e-3), batches(blobs()), thin=2)


@broken("dead_units", "blow_up")
def adam_kills_the_relus():
    fit(layers(16, 32, 32, 32, 4), classify, optax.adam(0.4), batches(blobs()), every=20)


@broken("dead_units")
def raw_features_saturate_tanh():
    x, y = blobs()
    loss, stream = partial(classify, model=tanh_mlp), batches((40 * x + 1000, y))
    fit(layers(16, 32, 4, gain=1), loss, optax.adam(1e-3), stream, name="train/loss", thin=5)


@broken("vanishing_gradients")
def twelve_sigmoid_layers():
    loss = partial(classify, model=partial(mlp, activation=jax.nn.sigmoid))
    fit(layers(*[16] * 13, 4, gain=0.8), loss, optax.sgd(0.1), batches(blobs()), 500)


@broken("lost_updates")
def weights_kept_in_bfloat16():
    params, stream = cast(layers(16, 32, 32, 4), jnp.bfloat16), batches(blobs())
    fit(params, classify, optax.adam(5e-5), stream, 1500, thin=5, every=100)


@broken("overfit")
def keras_memorises_a_small_set():
    keras_classifier(blobs(128, blur=1.8), blobs(256, 1, blur=1.8), width=128, epochs=60, rate=8e-3)


@broken("overfit")
def language_model_memorises_its_lines():
    language_model(text(32), optax.adam(3e-3), 600)


@broken("spike")
def a_few_batches_in_other_units():
    data = enumerate(batches(surface(), 64))
    stream = ((x, 40 * y if 520 <= i < 523 else y) for i, (x, y) in data)
    fit(layers(6, 32, 1), regress, optax.adam(5e-3), stream, 900, name="l2")


@broken("blow_up", "non_finite")
def schedule_grows_when_it_should_decay():
    optimizer = optax.sgd(optax.exponential_decay(4e-3, 100, 2.0), momentum=0.9)
    loss = partial(regress, model=partial(mlp, activation=jax.nn.gelu))
    scanned(layers(6, 32, 1), loss, optimizer, drawn(surface()), 800, name="cost", thin=5)


@broken("non_finite")
def log_of_a_softmax_that_underflows():
    def loss(params, batch):
        probabilities = jax.nn.softmax(mlp(params, batch[0]) / 0.02)
        return -jnp.mean(jnp.sum(jax.nn.one_hot(batch[1], 4) * jnp.log(probabilities), 1))

    fit(layers(16, 32, 4, gain=0.1), loss, optax.adam(1e-2), batches(blobs(blur=0.7)), thin=10)


@broken("non_finite")
def a_missing_value_in_the_data():
    x, y = blobs()
    x[4321, 5] = np.nan
    fit(layers(16, 32, 4), classify, optax.adam(2e-3), batches((x, y), 16), 1200, every=None)


@broken("recompiles")
def batches_of_many_sizes():
    (x, y), source = blobs(), rng(0)
    chosen = (source.integers(len(x), size=n) for n in source.integers(20, 38, size=60))
    fit(layers(16, 4), classify, optax.sgd(0.3), ((x[i], y[i]) for i in chosen), 60, every=None)


@broken("recompiles")
def rate_passed_as_a_static_argument():
    @partial(jax.jit, static_argnames="rate")
    def step(params, batch, rate):
        loss, grads = jax.value_and_grad(regress)(params, batch)
        return jax.tree.map(lambda w, g: w - rate * g, params, grads), loss

    params = layers(6, 1)
    for i, batch in zip(range(300), batches(surface(), 64), strict=False):
        params, loss = step(params, batch, rate=0.02 * 0.9 ** (i // 15))
        mc.log({"loss": loss}, i)


@broken("input_bound")
def slow_loader():
    def stream():
        for batch in batches(blobs()):
            time.sleep(0.012)
            yield batch

    fit(layers(16, 32, 4), classify, optax.adam(5e-3), stream(), 250)


@broken("key_reuse")
def one_dropout_key_for_ever():
    equinox_regressor(optax.adam(3e-3), itertools.repeat(jax.random.key(7)))


@broken("key_reuse")
def flow_matching_on_the_same_noise():
    flow_matching(itertools.repeat(jax.random.PRNGKey(3)))


@broken("not_learning")
def advantage_with_the_wrong_sign():
    reinforce(lambda to_go: to_go.mean(1, keepdims=True) - to_go)


@broken("blow_up", "not_learning")
def q_values_run_away():
    q_learning(discount=1.2, sync=1)


@broken("dead_units", "vanishing_gradients", "not_learning")
def all_weights_start_at_zero():
    fit(layers(16, 32, 32, 4, gain=0), classify, optax.adam(3e-3), batches(blobs()), name="nll")


@broken("non_finite", "blow_up")
def one_rate_of_a_sweep_diverges():
    params, draw = layers(6, 24, 1), drawn(surface())
    one = lambda rate: scanned(params, regress, optax.sgd(rate), draw, 400, thin=4)
    jax.vmap(one)(np.float32([0.01, 0.03, 0.06, 0.9]))


@broken("not_learning", "lost_updates")
def schedule_counted_in_epochs():
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-4, 5))
    val = ("validation/loss", blobs(512, 1))
    fit(layers(16, 32, 4), classify, optimizer, batches(blobs()), 800, thin=20, val=val)


@broken("not_learning")
def targets_broadcast_against_guesses():
    equinox_regressor(optax.adam(3e-3), keys(600), broadcast=True)


@broken("not_learning", "vanishing_gradients", "dead_units")
def weight_decay_swamps_the_gradient():
    optimizer = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.05))
    scanned(layers(16, 32, 32, 4, gain=0.6), classify, optimizer, drawn(blobs()), thin=3)


@broken("non_finite")
def norm_of_a_zero_bias_in_the_penalty():
    penalty = lambda params: sum(jnp.linalg.norm(each) for each in jax.tree.leaves(params))
    loss = lambda params, batch: classify(params, batch) + 1e-4 * penalty(params)
    fit(layers(16, 32, 4), loss, optax.adam(2e-3), batches(blobs()), 300, name="total", thin=25)
