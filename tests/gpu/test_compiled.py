"""What an accelerator's compiler makes of our code. Run these with `python3 tests/run --gpu`."""

from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import optax
import pytest
from jax import lax
from numpyro.infer import MCMC, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.mcmc import MCMCKernel

import monitor_client as mc

from harness.compiling import compiled

monitor, ADAM = mc.integrations.optax.monitor, optax.adam(0.1)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


SMALL = {"w": floats(128, 128), "b": floats(128)}
GIBIBYTE = [floats(8192, 8192)] * 4


def step(x, i):
    mc.progress(i, 10_000)
    return mc.snapshot("x", jnp.sin(x), i, every=100)


def scan(x, step=step):
    return lax.scan(lambda x, i: (step(x, i), None), x, jnp.arange(10_000))[0]


def test_a_plain_snapshot_is_a_wait_at_each_step():
    program = compiled(jax.jit(scan), floats(100))

    assert program.loops == {10_000: 2}


@pytest.mark.parametrize(
    ("loop", "shape"), [(scan, (100,)), (scan, (8192,)), (jax.vmap(scan), (8, 100))]
)
def test_a_buffered_scan_runs_in_stretches_and_never_copies_its_buffer(loop, shape):
    program = compiled(jax.jit(mc.buffered(loop)), floats(*shape))

    assert (program.loops, program.count("conditional")) == ({128: 0}, 0)
    assert program.largest_copy <= 8192 + 4  # one line


def test_so_does_the_inner_one_of_two():
    epochs = lambda x: lax.fori_loop(0, 5, lambda _, x: scan(x), x)

    assert compiled(jax.jit(mc.buffered(epochs)), floats(100)).loops == {128: 0}


@pytest.mark.parametrize(
    ("join", "loops"),
    [
        (lambda x: x + lax.axis_index("device"), {128: 0}),
        (lambda x: x + lax.psum(x, "device"), {}),
        (lambda x: x + mc.should_stop(), {}),
    ],
    ids=["apart", "psum", "should_stop"],
)
def test_devices_that_must_keep_in_step_share_one_copy_of_the_body(join, loops):
    def mapped(x):
        loop = mc.buffered(partial(scan, step=lambda x, i: join(step(x, i))))
        each = {"in_specs": jax.P("device"), "out_specs": jax.P("device")}
        return jax.shard_map(loop, mesh=jax.typeof(x).sharding.mesh, **each)(x)

    assert compiled(jax.jit(mapped), floats(100), sharded=True).loops == loops


@pytest.mark.parametrize("size", [8192, 500_000])
def test_a_buffered_step_never_waits(size):
    assert compiled(mc.buffered(jax.jit(step)), floats(size), 0).waits == 0


def training(optimizer):
    def step(params, state):
        loss = lambda params: sum(jnp.sum(jnp.tanh(x) ** 2) for x in jax.tree.leaves(params))
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


def compiled_training(optimizer, params, inside=None, outside=None, **options):
    same = lambda f: f
    jitted = jax.jit((inside or same)(training(optimizer)), donate_argnums=(0, 1))
    state = jax.eval_shape(optimizer.init, params)
    return compiled((outside or same)(jitted), params, state, **options)


@pytest.mark.parametrize("reduce", [None, True])
def test_optax_s_monitor_waits_once_and_never_under_buffered(reduce):
    optimizer = monitor(ADAM, reduce=reduce)
    loop = lambda step: lambda *state: scan(state, lambda state, _: step(*state))

    plain = compiled_training(optimizer, SMALL)
    by_step = compiled_training(optimizer, SMALL, outside=mc.buffered)
    looped = compiled_training(optimizer, SMALL, inside=lambda step: mc.buffered(loop(step)))

    assert (plain.waits, plain.count("conditional"), by_step.waits) == (1, 1, 0)
    assert (looped.count("conditional"), looped.loops) == (0, {128: 0})


@pytest.mark.parametrize(("wrap", "waits"), [(None, 1), (mc.buffered, 0)])
def test_it_summarises_a_sharded_gibibyte_where_it_lies(wrap, waits):
    bare = compiled_training(ADAM, GIBIBYTE, sharded=True)

    ours = compiled_training(monitor(ADAM), GIBIBYTE, outside=wrap, sharded=True)

    assert (ours.count("all-gather"), ours.waits) == (0, waits)
    assert ours.temporary_mib - bare.temporary_mib < 256


def test_trace_nans_tests_that_model_where_it_lies():
    program = compiled_training(ADAM, GIBIBYTE, inside=mc.trace_nans, sharded=True)

    assert (program.count("all-gather"), program.waits) == (0, 1)
    assert program.temporary_mib < 256


Position = namedtuple("Position", "x")


class Drift(MCMCKernel):
    sample_field = "x"

    def init(self, rng_key, *_, **__):
        return Position(jax.random.normal(rng_key, (10,)))

    def sample(self, state, *_):
        return Position(jnp.sin(state.x))


def mcmc(wrap, key):
    fit = MCMC(Drift(), num_warmup=0, num_samples=10_000, progress_bar=False)
    wrap(fit).run(key)
    return fit.get_samples()


def svi(wrap, key):
    model = partial(numpyro.sample, "x", numpyro.distributions.Normal())
    guide = AutoDelta(model, init_loc_fn=numpyro.infer.init_to_value(values={"x": 1.0}))
    fit = SVI(model, guide, numpyro.optim.SGD(0.1), Trace_ELBO())
    return wrap(fit).run(key, 10_000, progress_bar=False).losses


@pytest.mark.parametrize("fit", [mcmc, svi])
def test_numpyro_s_monitor_adds_no_wait_to_a_draw(fit):
    bare, ours = (
        compiled(jax.jit(partial(fit, wrap)), jax.random.PRNGKey(0))
        for wrap in (lambda fit: fit, mc.integrations.numpyro.monitor)
    )

    assert ours.loops == {128: bare.loops[10_000]}
