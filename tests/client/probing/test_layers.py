"""What ``probe`` finds and measures, against the same numbers computed by hand."""

import inspect
import linecache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from monitor_client.nans.invocation import Invocation
from monitor_client.probing.program import Programs
from monitor_client.tracing.jit_options import parameter_names

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(16, 4)).astype("f4"), rng.normal(size=(16, 2)).astype("f4")
TOKENS = rng.integers(0, 11, (4, 6))
KEY = jax.random.key(0)


def normal(*shape):
    return (rng.normal(size=shape) / 2).astype("f4")


def rms(x):
    return np.sqrt(np.mean(np.square(np.asarray(x, "f8"))))


def probed(step, *args, keep=()):
    """Each layer's record and statistics by its label, and the program."""
    call = Invocation(step, parameter_names(step), args, {})
    program = Programs(keep).of(call)
    program.check()
    statistics, outputs = jax.device_get(program.run(call))
    found = {
        layer.name: dict(layer, output=outputs.get(layer.name))
        | {name: values[at] for name, values in statistics.items()}
        for at, layer in enumerate(program.layers)
    }
    return found, program


def assert_measured(layer, old, new, gradient, output=None, rtol=1e-4):
    wanted = {"weight_rms": rms(old), "grad_rms": rms(gradient)}
    wanted["update_ratio"] = rms(np.asarray(new, "f8") - np.asarray(old, "f8")) / rms(old)
    if output is not None:
        wanted |= {"output_rms": rms(output), "output_max": np.abs(output).max()}
    assert {name: layer[name] for name in wanted} == pytest.approx(wanted, rel=rtol)


# "z" comes first in the data's way, and last in the tree's. Two of its 8 units are far below 0.
PARAMS = {
    "z": {"w": normal(4, 8), "b": np.array([-30, -30, 0, 0, 0, 0, 0, 0], "f4")},
    "a": {"w": normal(8, 2), "b": normal(2)},
}


def mlp_loss(params, x, y, activation=jax.nn.relu):
    hidden = activation(x @ params["z"]["w"] + params["z"]["b"])
    return jnp.mean((hidden @ params["a"]["w"] + params["a"]["b"] - y) ** 2)


def stepper(optimizer, gradient=None):
    def step(params, state, x, y):
        grads = (gradient or jax.grad(mlp_loss))(params, x, y)
        updates, state = optimizer.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    return jax.jit(step)


def assert_mlp(step, state, params=PARAMS, x=X, y=Y):
    found, program = probed(step, params, state, x, y)
    new, grads = step(params, state, x, y)[1], jax.grad(mlp_loss)(PARAMS, X, Y)
    first = X @ PARAMS["z"]["w"] + PARAMS["z"]["b"]
    outputs = {"z": first, "a": np.maximum(first, 0) @ PARAMS["a"]["w"] + PARAMS["a"]["b"]}
    assert list(found) == ["params/z/w", "params/a/w"]
    assert not program.gaps
    for name, layer in zip("za", found.values(), strict=True):
        assert_measured(layer, PARAMS[name]["w"], new[name]["w"], grads[name]["w"], outputs[name])
    assert [(x["dead"], x["examples"]) for x in found.values()] == [(0.25, 16), (0, 16)]
    return found


def test_a_layer_has_its_shape_and_line():
    first, last = assert_mlp(stepper(optax.sgd(0.1)), optax.sgd(0.1).init(PARAMS)).values()
    assert "activation(" in linecache.getline(first["file"], first["line"])
    fields = ("kind", "shape", "dtype", "trained", "activation", "last", "depth")
    assert [first[name] for name in fields] == ["dense", (4, 8), "float32", True, True, False, 0]
    assert [last[name] for name in fields] == ["dense", (8, 2), "float32", True, False, True, 1]


thorough = lambda *values: pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.01)),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9)),
        thorough(optax.MultiSteps(optax.adam(0.01), 1)),
        thorough(optax.apply_if_finite(optax.sgd(0.1), 3)),
        thorough(optax.MultiSteps(optax.adam(0.01), 4)),
        thorough(optax.adafactor(0.01)),
        thorough(optax.lamb(0.01)),
        thorough(optax.lion(0.01)),
        thorough(optax.contrib.muon(0.01)),
        thorough(optax.chain(optax.sgd(0.1), optax.ema(0.9))),
    ],
    ids=lambda _: "optimizer",
)
def test_the_gradient_is_the_one_that_the_optimiser_gets(optimizer):
    assert_mlp(stepper(optimizer), optimizer.init(PARAMS))


def accumulated_in_a_scan(params, x, y):
    add = lambda total, batch: (optax.tree.add(total, jax.grad(mlp_loss)(params, *batch)), None)
    batches = x.reshape(4, 4, -1), y.reshape(4, 4, -1)
    total, _ = lax.scan(add, optax.tree.zeros_like(params), batches)
    return jax.tree.map(lambda g: g / 4, total)


def accumulated_in_python(params, x, y):
    halves = [jax.grad(mlp_loss)(params, x[at::2], y[at::2]) for at in range(2)]
    return jax.tree.map(lambda a, b: (a + b) / 2, *halves)


def with_a_loss_scale(params, x, y):
    scaled = jax.grad(lambda params: 1024 * mlp_loss(params, x, y))(params)
    return jax.tree.map(lambda g: g * (1 / 1024), scaled)


def by_example(params, x, y):
    each = jax.vmap(jax.grad(mlp_loss), (None, 0, 0))(params, x, y)
    return jax.tree.map(lambda g: g.mean(0), each)


def on_each_device(params, x, y):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    local = lambda *given: lax.pmean(jax.grad(mlp_loss)(*given), "i")
    specs = {"in_specs": (P(), P("i"), P("i")), "out_specs": P()}
    return jax.shard_map(local, mesh=mesh, check_vma=False, **specs)(params, x, y)


def through_shard_map(params, x, y):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    local = lambda *given: lax.pmean(mlp_loss(*given), "i")
    specs = {"in_specs": (P(), P("i"), P("i")), "out_specs": P()}
    return jax.grad(jax.shard_map(local, mesh=mesh, **specs))(params, x, y)


@pytest.mark.parametrize(
    "gradient",
    [
        accumulated_in_a_scan,
        thorough(accumulated_in_python),
        with_a_loss_scale,
        thorough(by_example),
        thorough(on_each_device),
        through_shard_map,
        jax.grad(jax.checkpoint(mlp_loss)),
        thorough(jax.grad(jax.jit(mlp_loss))),
    ],
)
def test_it_does_not_matter_how_the_gradient_is_taken(gradient):
    optimizer = optax.adam(0.01)
    assert_mlp(stepper(optimizer, gradient), optimizer.init(PARAMS))


@pytest.mark.parametrize("kind", [thorough(AxisType.Auto), AxisType.Explicit])
def test_sharded_weights_and_batches(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    put = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, P(*spec)))
    params = jax.tree.map(put, PARAMS)
    params["z"] = {"w": put(PARAMS["z"]["w"], None, "model"), "b": put(PARAMS["z"]["b"], "model")}
    gather = lambda x: (
        jax.nn.relu(x) if kind is AxisType.Auto else jax.sharding.reshard(jax.nn.relu(x), P("data"))
    )
    gradient = jax.grad(lambda *given: mlp_loss(*given, gather))
    with jax.set_mesh(mesh):
        step, state = stepper(optax.sgd(0.1), gradient), optax.sgd(0.1).init(params)
        assert_mlp(step, state, params, put(X, "data"), put(Y, "data"))


@pytest.mark.parametrize(
    ("activation", "dead"),
    [
        (jax.nn.gelu, 0.25),
        thorough(jax.nn.sigmoid, 0.25),
        (jax.nn.leaky_relu, 0),
        (lambda x: jnp.tanh(-x) / 1000, 0.25),
        (lambda x: jax.nn.softmax(x), 0),
        thorough(lambda x: jnp.where(x > 0, x, 0).T.T, 0.25),
        thorough(lambda x: jax.nn.gelu(x, approximate=False), 0.25),
        thorough(jax.nn.silu, 0.25),
        thorough(jax.nn.elu, 0.25),
        thorough(jax.nn.softplus, 0.25),
        thorough(jax.nn.relu6, 0.25),
        thorough(jax.nn.mish, 0.25),
        thorough(lambda x: jax.nn.relu(x) ** 2, 0.25),
        thorough(lambda x: jax.nn.relu(jax.nn.standardize(x, axis=0)), 0),
    ],
)
def test_a_unit_is_dead_where_its_activation_is_flat(activation, dead):
    step = stepper(optax.sgd(0.1), jax.grad(lambda *given: mlp_loss(*given, activation)))
    found, _ = probed(step, PARAMS, optax.sgd(0.1).init(PARAMS), X, Y)
    assert found["params/z/w"]["dead"] == dead


def test_a_perfect_fit_is_not_a_dead_output():
    def step(w, x):
        loss = lambda w: optax.sigmoid_binary_cross_entropy(x @ w, x[:, :1] > 0).mean()
        return w - 0.1 * jax.grad(loss)(w)

    (layer,) = probed(step, np.array([[1e4], [0], [0], [0]], "f4"), X)[0].values()
    assert (layer["dead"], layer["trained"]) == (0, True)


def test_lost_updates_are_told_from_frozen_weights():
    labels = {"z": "frozen", "a": "slow"}
    optimizer = optax.partition({"frozen": optax.set_to_zero(), "slow": optax.adam(1e-7)}, labels)
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    frozen, slow = probed(stepper(optimizer), params, optimizer.init(params), X, Y)[0].values()
    fields = ("trained", "update_ratio", "update_lost", "dtype")
    assert [frozen[name] for name in fields] == [False, 0, 0, "bfloat16"]
    assert [slow[name] for name in fields] == [True, 0, 1, "bfloat16"]
    assert frozen["grad_rms"] == 0 < slow["grad_rms"]


def test_a_vanishing_gradient_does_not_underflow():
    tiny = jax.grad(lambda *given: 1e-30 * mlp_loss(*given))
    found, _ = probed(stepper(optax.sgd(0.1), tiny), PARAMS, optax.sgd(0.1).init(PARAMS), X, Y)
    wanted = 1e-30 * rms(jax.grad(mlp_loss)(PARAMS, X, Y)["z"]["w"])
    assert found["params/z/w"]["grad_rms"] == pytest.approx(wanted, rel=1e-4, abs=0)


def test_a_target_network_has_no_gradient_and_data_is_no_layer():
    def step(online, target, batch):
        q = lambda p: jnp.tanh(batch["graph"] @ batch["x"][batch["rows"]] @ p[0]) @ p[1]
        grads = jax.grad(lambda p: jnp.mean((q(p) - 0.9 * q(target)) ** 2))(online)
        online = jax.tree.map(lambda w, g: w - 0.1 * g, online, grads)
        return optax.incremental_update(online, target, 0.01), online

    online, target = ([normal(4, 8), normal(8, 2)] for _ in range(2))
    batch = {"x": X, "graph": normal(5, 5), "rows": np.arange(5)}
    found, _ = probed(step, online, target, batch)
    trained = {name: layer["trained"] for name, layer in found.items()}
    assert trained == {"online/0": True, "online/1": True, "target/0": False, "target/1": False}


@pytest.mark.parametrize(
    ("wrap", "reverse"), [thorough(lambda f: f, False), (jax.checkpoint, True)]
)
def test_each_layer_under_a_scan_has_an_entry(wrap, reverse):
    params = {"up": normal(3, 4, 8), "bias": np.zeros((3, 8), "f4"), "down": normal(3, 8, 4)}
    params["bias"][1, :4], params["head"] = -30, normal(4, 2)

    def block(x, layer):
        up, bias, down = layer
        return x + jax.nn.relu(hidden := x @ up + bias) @ down, hidden

    def loss(p):
        x, hidden = lax.scan(wrap(block), X, (p["up"], p["bias"], p["down"]), reverse=reverse)
        return jnp.mean((x @ p["head"]) ** 2), hidden

    def step(p):
        grads, hidden = jax.grad(loss, has_aux=True)(p)
        return jax.tree.map(lambda w, g: w - 0.1 * g, p, grads), grads, hidden

    found, _ = probed(jax.jit(step), params, keep=["up"])
    new, grads, hidden = jax.jit(step)(params)
    order = range(3)[:: -1 if reverse else 1]
    assert list(found) == [*(f"p/{n}[{at}]" for at in order for n in ("up", "down")), "p/head"]
    assert [layer["depth"] for layer in found.values()] == list(range(7))
    for at in range(3):
        layer = found[f"p/up[{at}]"]
        assert_measured(layer, params["up"][at], new["up"][at], grads["up"][at], hidden[at])
        assert (layer["shape"], layer["dead"]) == ((4, 8), (hidden[at] <= 0).all(0).mean())
        np.testing.assert_allclose(layer["output"], hidden[at], rtol=1e-5, atol=1e-6)


def test_several_steps_in_one_call_are_measured_together():
    def epoch(params, xs, ys):
        def step(p, batch):
            grads = jax.grad(mlp_loss)(p, *batch)
            return jax.tree.map(lambda w, g: w - 0.1 * g, p, grads), grads

        return lax.scan(step, params, (xs, ys))

    given = PARAMS, X.reshape(2, 8, 4), Y.reshape(2, 8, 2)
    (found, _), (new, grads) = probed(epoch, *given), epoch(*given)
    assert list(found) == ["params/z/w", "params/a/w"]
    assert_measured(found["params/z/w"], PARAMS["z"]["w"], new["z"]["w"], grads["z"]["w"])


def own_line(layer):
    assert layer["file"] == inspect.getsourcefile(own_line)
    return linecache.getline(layer["file"], layer["line"])


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x = x + linen.MultiHeadDotProductAttention(2, name="attention")(linen.LayerNorm()(x))
        hidden = linen.Dense(16, name="up", bias_init=linen.initializers.constant(-30))(x)
        return x + linen.Dense(8, name="down")(linen.gelu(hidden)), None


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(11, 8, name="embed")
        stack = linen.scan(
            linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(stack(name="blocks")(embed(tokens), None)[0])


def test_a_linen_transformer():
    from flax.training.train_state import TrainState

    params = jax.jit(Transformer().init)(KEY, TOKENS)["params"]
    state = TrainState.create(apply_fn=Transformer().apply, params=params, tx=optax.sgd(0.1))

    @jax.jit
    def step(state, tokens):
        logits = lambda params: state.apply_fn({"params": params}, tokens)
        loss = lambda p: optax.softmax_cross_entropy_with_integer_labels(logits(p), tokens).mean()
        grads = jax.grad(loss)(state.params)
        return state.apply_gradients(grads=grads), grads

    found, program = probed(step, state, TOKENS)
    new, grads = step(state, TOKENS)
    parts = [*(f"attention/{x}" for x in ("query", "key", "value", "out")), "up", "down"]
    blocks = [f"state/params/blocks/{part}/kernel[{at}]" for at in range(2) for part in parts]
    assert list(found) == ["state/params/embed/embedding", *blocks]
    assert not program.gaps
    kinds = ["embedding", *(["attention"] * 3 + ["dense"] * 3) * 2]
    assert [layer["kind"] for layer in found.values()] == kinds
    assert [name for name, layer in found.items() if layer["dead"]] == blocks[4::6]
    trees = (params, new.params, grads)
    assert_measured(
        found["state/params/embed/embedding"], *(t["embed"]["embedding"] for t in trees)
    )
    assert_measured(
        found[blocks[6]], *(t["blocks"]["attention"]["query"]["kernel"][1] for t in trees)
    )
    assert "MultiHead" in own_line(found[blocks[0]])
    assert "embed(" in own_line(found["state/params/embed/embedding"])


def test_an_nnx_convolution():
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(1, 4, (2, 2), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.drop, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            x = nnx.relu(nnx.max_pool(self.norm(self.conv(x)), (2, 2)))
            return self.head(self.drop(x).mean((1, 2)))

    @nnx.jit
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)
        return grads

    model, images = Network(nnx.Rngs(0)), X.reshape(4, 4, 4, 1)
    model.norm.bias[...] = jnp.array([-30.0, 0, 0, 0])
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    old, output = model.conv.kernel[...], model.conv(images)
    found, _ = probed(step, model, optimizer, images)
    assert optimizer.step[...] == 0
    grads, conv = step(model, optimizer, images), found["model/conv/kernel"]
    assert list(found) == ["model/conv/kernel", "model/head/kernel"]
    assert_measured(conv, old, model.conv.kernel[...], grads["conv"]["kernel"][...], output)
    assert (conv["kind"], conv["dead"]) == ("convolution", 0.25)
    assert "self.conv" in own_line(conv)


def test_an_equinox_model():
    class Network(eqx.Module):
        embed: eqx.nn.Embedding
        conv: eqx.nn.Conv1d
        mlp: eqx.nn.MLP

        def __call__(self, tokens):
            x = jnp.tanh(self.conv(jax.vmap(self.embed)(tokens).T))
            return self.mlp(x.mean(1))

    @eqx.filter_jit
    def step(model, tokens):
        grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(tokens) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), grads

    parts = eqx.nn.Embedding(11, 3, key=KEY), eqx.nn.Conv1d(3, 4, 2, key=KEY)
    model = Network(*parts, eqx.nn.MLP(4, 2, 8, 1, key=KEY))
    biases = jnp.array([[30.0], [0], [0], [0]]), jnp.array([-30.0] * 4 + [30.0] * 4)
    model = eqx.tree_at(lambda m: (m.conv.bias, m.mlp.layers[0].bias), model, biases)
    found, _ = probed(step, model, TOKENS)
    assert [(name, layer["kind"], layer["dead"]) for name, layer in found.items()] == [
        ("model/embed/weight", "embedding", 0),
        ("model/conv/weight", "convolution", 0.25),
        ("model/mlp/layers/0/weight", "dense", 0.5),
        ("model/mlp/layers/1/weight", "dense", 0),
    ]
    hidden = found["model/mlp/layers/0/weight"]
    assert_measured(hidden, *(each.mlp.layers[0].weight for each in (model, *step(model, TOKENS))))
    assert "self.mlp" in own_line(hidden)


@pytest.mark.parametrize("cell", [linen.GRUCell, thorough(linen.OptimizedLSTMCell)])
def test_a_recurrent_weight_is_one_layer(cell):
    model, xs = linen.RNN(cell(3)), X.reshape(2, 8, 4)
    params = jax.jit(model.init)(KEY, xs)

    @jax.jit
    def step(params):
        grads = jax.grad(lambda p: jnp.mean(model.apply(p, xs) ** 2))(params)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), grads

    found, _ = probed(step, params)
    trees = [each["params"]["cell"] for each in (params, *step(params))]
    assert len(found) == len(trees[0])
    for gate in trees[0]:
        layer = found[f"params/params/cell/{gate}/kernel"]
        assert_measured(layer, *(tree[gate]["kernel"] for tree in trees))
        assert (layer["examples"], layer["dead"]) == (16, 0)


def test_an_nnx_state_under_jax_jit():
    graph, params = nnx.split(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    loss = lambda params, x, y: jnp.mean((nnx.merge(graph, params)(x) - y) ** 2)
    step, state = stepper(optax.adam(0.01), jax.grad(loss)), optax.adam(0.01).init(params)
    found, _ = probed(step, params, state, X, Y)
    trees = params, step(params, state, X, Y)[1], jax.grad(loss)(params, X, Y)
    assert_measured(found["params/kernel"], *(tree["kernel"][...] for tree in trees))


def test_a_weight_in_a_kernel_is_named():
    @jax.custom_vjp
    def product(x, w):
        return jax.pure_callback(np.matmul, jax.ShapeDtypeStruct((16, 8), np.float32), x, w)

    product.defvjp(lambda x, w: (product(x, w), x), lambda x, g: (None, x.T @ g))
    loss = lambda p, x, y: jnp.mean(product(x, p["z"]["w"]) @ p["a"]["w"])
    state = optax.sgd(0.1).init(PARAMS)
    found, program = probed(stepper(optax.sgd(0.1), jax.grad(loss)), PARAMS, state, X, Y)
    assert list(found) == ["params/a/w"]
    assert ["params/z/w" in gap for gap in program.gaps] == [True]


def in_python(start, stop, body, x):
    for at in range(start, stop):
        x = body(at, x)
    return x


@pytest.mark.parametrize("loop", [lax.fori_loop, thorough(in_python)])
def test_so_has_each_layer_that_is_taken_from_a_stack_by_its_index(loop):
    params = {"up": normal(3, 4, 8), "down": normal(3, 8, 4)}
    block = lambda p, at, x: jnp.tanh(x @ p["up"][at]) @ p["down"][at]
    gradient = jax.grad(lambda p: jnp.mean(loop(0, 3, lambda at, x: block(p, at, x), X) ** 2))
    step = jax.jit(lambda p: jax.tree.map(lambda w, g: w - 0.1 * g, p, gradient(p)))
    found, _ = probed(step, params)
    assert list(found) == [f"p/{name}[{at}]" for at in range(3) for name in params]
    assert [(x["depth"], x["last"], x["examples"]) for x in found.values()] == [
        (depth, depth == 5, 16) for depth in range(6)
    ]
    trees, output = (params, step(params), gradient(params)), block(params, 0, X) @ params["up"][1]
    assert_measured(found["p/up[1]"], *(tree["up"][1] for tree in trees), output)
