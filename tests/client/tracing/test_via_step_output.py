"""``mc.buffered(jax.jit(step))``, called from Python."""

import gc
import weakref
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc
from monitor_client.lifecycle import active
from monitor_client.tracing import via_step_output

from harness.cases import costly
from harness.platforms import as_on_an_accelerator
from harness.stored import Stored, assert_same_bits


@pytest.fixture
def callbacks(monkeypatch):
    """The series whose rows came by a callback."""
    names, deliver = set(), active.deliver
    monkeypatch.setattr(active, "deliver", lambda s, *rest: names.add(s.name) or deliver(s, *rest))
    return names


def double(x, i, every=1):
    return mc.snapshot("x", x, i, every=every) * 2


def repeat(step, x, steps=5):
    for i in range(steps):
        x = step(x, i)
    return x


def test_it_is_traced_once_and_on_a_cpu_only_large_rows_that_are_seldom_kept_call_back(
    record, callbacks, caplog
):
    traces = []

    @jax.jit
    def step(x, i):
        traces.append(i)
        mc.snapshot("large", jnp.full(10_000, x), i, every=2)
        mc.snapshot("always", jnp.full(10_000, x), i)
        mc.snapshot("counted", x, every=2)
        mc.progress(i, 5)
        return double(x, i, every=2)

    first = record(repeat, mc.buffered(step), jnp.float32(1))
    with jax.log_compiles():
        again = record(repeat, mc.buffered(step), jnp.float32(1))

    for stored in (first, again):
        assert stored.result == 32
        assert stored["x"].value.tolist() == stored["large"].value[:, -1].tolist() == [1, 4, 16]
        assert stored["counted"].step.tolist() == stored["x"].step.tolist() == [0, 2, 4]
        assert stored["always"].value[:, 0].tolist() == [1, 2, 4, 8, 16]
        assert stored.attrs["bars"]["progress"]["0"]["done"] == 5
    assert (callbacks, len(traces), caplog.text) == ({"large"}, 1, "")


def test_on_an_accelerator_those_are_outputs_too_and_are_read_only_if_kept(
    record, callbacks, monkeypatch
):
    @jax.jit
    def step(x, i):
        for lanes, every in [(1, 2), (3, 4)]:
            large = partial(mc.snapshot, str(every), step=i, every=every)
            jax.vmap(large)(x + jnp.arange(lanes)[:, None] + jnp.zeros(9_000))
        return double(x, i)

    reads, read = [], via_step_output._OnDevice.read
    monkeypatch.setattr(via_step_output._OnDevice, "read", lambda *a: reads.append(1) or read(*a))
    with as_on_an_accelerator():
        stored = record(repeat, mc.buffered(step), jnp.float32(1))

    assert stored["2"].value[:, -1].tolist() == [1, 4, 16]
    assert stored["4"].sorted().value[:, -1].tolist() == [1, 16, 2, 17, 3, 18]
    assert (stored["x"].step.tolist(), callbacks, len(reads)) == ([0, 1, 2, 3, 4], set(), 3 + 2)


def test_static_and_donated_arguments_stay_so(record, callbacks):
    def step(n, x, i, label, *, y, power):
        assert (type(n), label, type(power)) == (int, "a", int)
        assert mc.is_traced(i)
        return double(x, i) + n, y**power

    options = {"static_argnums": (0, 3), "static_argnames": "power", "donate_argnames": ("x", "y")}
    buffered = mc.buffered(jax.jit(step, **options))
    x, y, i = jnp.ones(3), jnp.ones(2), jnp.int32(1)

    stored = record(
        lambda: buffered(5, buffered(2, x, 0, "a", y=y, power=2)[0], i, "a", y=1.0, power=3)
    )

    assert stored.result[0].tolist() == [13] * 3
    assert stored["x"].value.tolist() == [[1] * 3, [4] * 3]
    assert (x.is_deleted(), y.is_deleted(), i.is_deleted(), callbacks) == (True, True, False, set())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@costly
def test_shardings_stay_as_they_were_given(record, callbacks, caplog, kind):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(kind,))
    split, whole = NamedSharding(mesh, P("a")), NamedSharding(mesh, P())
    options = {"in_shardings": (split, None), "out_shardings": (split, whole), "donate_argnums": 0}
    step = mc.buffered(jax.jit(lambda x, i: (double(x, i), x + 1), **options))

    stored = record(lambda: step(step(np.arange(8.0, dtype=np.float32), 0)[0], 1))

    assert [each.sharding.is_equivalent_to(split, 1) for each in stored.result] == [True, False]
    assert stored["x"].value.tolist() == [list(range(8)), list(range(0, 16, 2))]
    assert (callbacks, caplog.text) == (set(), "")


def test_one_sharding_for_all_holds_for_any_structure(record, caplog):
    split = NamedSharding(jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,)), P("a"))
    copies = lambda tree, n: [mc.snapshot("x", tree)] * n
    step = mc.buffered(jax.jit(copies, static_argnums=1, out_shardings=split))
    x = jnp.ones(4)

    stored = record(lambda: [step(x, 1), step(x, 2), step({"a": x, "b": x}, 1)])

    assert [each.sharding for each in jax.tree.leaves(stored.result)] == [split] * 5
    assert "buffered" not in caplog.text


def test_no_row_is_lost_when_results_are_dropped_and_the_device_is_behind(script, server):
    code = """
        @mc.buffered
        @jax.jit
        def step(x, i):
            x = jax.lax.fori_loop(0, 10, lambda _, x: jnp.tanh(x @ x), x)
            mc.snapshot("small", x[0, 0], i)
            mc.snapshot("large", x, i, every=2)

        only_small = mc.buffered(jax.jit(lambda x, i: mc.snapshot("last", (x @ x)[0, 0], i) * 0))
        for i in range(20):
            step(jnp.eye(256), i)
        for i in range(20):
            only_small(jnp.eye(512), i)
    """
    stored = Stored(server.store / script(code).finish().run_id)

    assert stored["small"].step.tolist() == stored["last"].step.tolist() == list(range(20))
    assert stored["large"].step.tolist() == list(range(0, 20, 2))


def test_rows_of_one_name_keep_their_order_whichever_way_they_leave(record):
    step = mc.buffered(jax.jit(double))

    @mc.buffered
    @jax.jit
    def mixed(x, i):
        return lax.fori_loop(i + 1, i + 3, lambda i, x: double(x, i), double(x, i))

    def program():
        x = jnp.float32(1)
        for i in range(0, 60, 6):
            x = mixed(jax.jit(double)(step(double(x, i), i + 1), i + 2), i + 3)

    rows = record(program)["x"]

    assert sorted(rows.step[3:6].tolist()) == [
        3,
        4,
        5,
    ]  # JAX does not order one program's callbacks
    assert np.minimum(rows.step % 6, 3).tolist() == [0, 1, 2, 3, 3, 3] * 10
    assert (rows.step // 6).tolist() == sorted(rows.step // 6)


def test_methods_and_partial_functions_take_the_same_path(record, callbacks, caplog):
    class Trainer:
        @partial(jax.jit, static_argnums=0)
        def step(self, x, i):
            return double(x, i)

    for step in (Trainer().step, partial(jax.jit(double), every=1)):
        assert record(repeat, mc.buffered(step), 1.0, 3)["x"].value.tolist() == [1, 2, 4]
    assert (callbacks, caplog.text) == (set(), "")


def test_a_jit_that_cannot_be_wrapped_says_so_and_still_records(record, caplog):
    step = jax.jit(double, compiler_options={"xla_embed_ir_in_executable": True})

    assert record(repeat, mc.buffered(step), 1.0, 3)["x"].value.tolist() == [1, 2, 4]
    assert caplog.text.count("Put it inside") == 1


def test_the_user_s_own_errors_and_effects_are_as_they_were(record, capsys):
    with pytest.raises(jax.errors.TracerBoolConversionError):
        mc.buffered(jax.jit(lambda x: bool(x)))(1.0)
    ref = jax.new_ref(0.0)

    @mc.buffered
    @jax.jit
    def step(x, i):
        jax.debug.print("step {}", i, ordered=True)
        ref[...] += x
        return double(x, i)

    assert record(repeat, step, 1.0, 2)["x"].value.tolist() == [1, 2]
    assert (capsys.readouterr().out, ref[...]) == ("step 0\nstep 1\n", 3)


def test_a_function_that_is_dropped_is_freed(record):
    step = jax.jit(lambda x, i: double(x, i))
    record(mc.buffered(step), 1.0, 0)
    alive, step = weakref.ref(step), None
    gc.collect()

    assert alive() is None


def fit_nnx(wrap, watch):
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @wrap
    def step(model, optimizer, i):
        loss, grads = nnx.value_and_grad(lambda model: (model(jnp.ones(3)) ** 2).sum())(model)
        optimizer.update(model, grads)
        return watch("loss", loss, i)

    losses = [step(model, optimizer, i) for i in range(4)]
    return np.array(losses), model.layers[0].kernel[...]


def fit_equinox(wrap, watch):
    model, losses = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)), []

    @wrap
    def step(model, i, rate):
        assert type(rate) is float
        loss, grads = eqx.filter_value_and_grad(lambda model: model(jnp.ones(3))[0] ** 2)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -rate * g, grads)), watch(
            "loss", loss, i
        )

    for i in range(4):
        model, loss = step(model, jnp.int32(i), 0.1)
        losses.append(loss)
    return np.array(losses), model.layers[0].weight


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize(
    ("fit", "jit"),
    [(fit_nnx, nnx.jit), (fit_equinox, eqx.filter_jit(donate="all"))],
    ids=["nnx", "equinox"],
)
def test_flax_and_equinox_train_as_they_did(record, callbacks, caplog, fit, jit, outside):
    wrap = (lambda f: mc.buffered(jit(f))) if outside else lambda f: jit(mc.buffered(f))

    stored = record(fit, wrap, mc.snapshot)

    jax.tree.map(assert_same_bits, stored.result, fit(jit, lambda _, loss, __: loss))
    assert_same_bits(stored["loss"].value, stored.result[0])
    assert (callbacks, caplog.text) == (set() if outside else {"loss"}, "")


@pytest.mark.parametrize("nothing", [None, (), {}])
@pytest.mark.parametrize("by_name", [False, True])
def test_it_donates_an_argument_that_was_empty_in_the_first_call(record, nothing, by_name):
    @mc.buffered
    @partial(jax.jit, donate_argnames="x")
    def step(i, other, x):
        return double(x, i) if jax.tree.leaves(x) else jnp.ones(3)

    def fit():
        call = lambda i, other, x: step(i, other, x=x) if by_name else step(i, other, x)
        first = call(0, nothing, nothing)
        second, other = call(1, nothing, first), jnp.ones(3)
        call(2, other, second)
        return first.is_deleted(), second.is_deleted(), other.is_deleted()

    assert record(fit).result == (True, True, False)


@pytest.mark.parametrize("lower", [lambda f: f.lower, lambda f: lambda *a: f.trace(*a).lower()])
def test_compiled_ahead_of_time_it_has_the_same_results_and_rows(record, callbacks, lower):
    plain = jax.jit(double, static_argnums=2, donate_argnums=0)
    given = jax.ShapeDtypeStruct((3,), jnp.float32), 0, 2
    compiled, expected = (lower(f)(*given).compile() for f in (mc.buffered(plain), plain))

    stored = record(repeat, compiled, first := jnp.ones(3))

    assert stored.result.tolist() == [32] * 3
    assert stored["x"].value[:, 0].tolist() == [1, 4, 16]
    assert first.is_deleted()
    assert not callbacks
    for name in ("in_tree", "out_tree", "out_info", "output_shardings"):
        assert getattr(compiled, name) == getattr(expected, name)
    assert compiled.memory_analysis().alias_size_in_bytes == first.nbytes


def test_it_has_the_other_methods_of_a_jitted_function_and_lends_them_to_no_wrapper(record):
    traces = []
    step = mc.buffered(jax.jit(lambda x, i: traces.append(i) or double(x, i)))

    record(lambda: [step(1.0, 0), step.clear_cache(), step(1.0, 1)])

    assert len(traces) == 2
    assert step.eval_shape(jnp.ones(3), 0).shape == (3,)
    assert not hasattr(jax.vmap(step), "lower")
    assert isinstance(jax.jit(step).lower(1.0, 0), jax.stages.Lowered)
    with pytest.raises(ValueError, match="JAX_MONITOR_DISABLED"):
        jax.export.export(step)(1.0, 0)


@pytest.mark.parametrize("jit", [nnx.jit, eqx.filter_jit])
def test_a_library_s_jit_is_compiled_ahead_of_time_too(record, callbacks, jit):
    step = mc.buffered(jit(lambda x, i: double(x, i))).lower(jnp.ones(3), jnp.int32(0)).compile()

    stored = record(repeat, lambda x, i: step(x, jnp.int32(i)), jnp.ones(3))

    assert (stored.result[0], stored["x"].step.tolist()) == (32, [0, 1, 2, 3, 4])
    assert not callbacks


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit, eqx.filter_jit])
def test_the_function_that_it_was_given_is_left_as_it_was(record, callbacks, jit):
    """Also while the buffered one runs, as another thread would see it."""
    attributes = []
    plain = jit(lambda x, i: attributes.append(dict(vars(plain))) or double(x, i))
    before = dict(vars(plain))

    stored = record(lambda: mc.buffered(plain)(jnp.ones(3), jnp.int32(0)))

    assert (attributes, stored["x"].step.tolist(), callbacks) == ([before], [0], set())
