"""Which rows count when a loop records a step again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import monitor_client as mc

from harness.stored import Stored

PATHS = {
    "plain": jax.jit,
    "buffered(jit)": lambda f: mc.buffered(jax.jit(f)),
    "jit(buffered)": lambda f: jax.jit(mc.buffered(f)),
}
each_path = pytest.mark.parametrize("compiled", PATHS.values(), ids=PATHS)


def current(run, name="x"):
    """For each chain, its values by step. Those of a series with repeats are lists."""
    data = mc.open_run(run.url)[name].to_dataset().load()
    found = {}
    for at, chain in enumerate(data["chain"].values.tolist()):
        cells = zip(
            data["step"].values.tolist(),
            data["value"].values[at],
            data["mask"].values[at],
            strict=True,
        )
        found[chain] = {s: (v[m] if m.ndim else v).tolist() for s, v, m in cells if m.any()}
    return found


def loop(steps, value, **options):
    for step in steps:
        mc.snapshot("x", value, step, **options)


shuffled = np.random.default_rng(0).permutation(300).tolist()
irregular = np.cumsum(np.random.default_rng(0).integers(1, 9, 100) * 2).tolist()


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (range(1000), range(300), []),
        (range(3), range(1), []),
        (range(700), range(500, 600), range(500)),
        (range(700), range(697, 699), range(697)),
        (range(0, 1000, 10), range(505, 600, 10), range(0, 510, 10)),
        (range(1, 20), range(5), []),
        (irregular, [step + 1 for step in irregular[:9]], irregular[:1]),
        (range(99, -1, -1), range(99, -1, -1), []),
    ],
    ids=[
        "shorter",
        "one step",
        "rolled back",
        "a little",
        "thinned",
        "from 1",
        "irregular",
        "down",
    ],
)
@pytest.mark.parametrize("apart", [False, True], ids=["in one frame", "in two"])
def test_a_loop_that_starts_over_replaces_all_that_followed(server, first, second, left, apart):
    with mc.run() as run:
        loop(first, 1.0)
        if apart:
            run.flush()
        loop(second, 2.0)

    assert current(run) == {0: dict.fromkeys(left, 1) | dict.fromkeys(second, 2)}
    assert mc.open_run(run.url, raw=True)["x"].sizes["row"] == len(first) + len(second)


@pytest.mark.parametrize(
    "steps",
    [shuffled, [*range(1, 20), 0], [*range(99, -1, -1), *range(199, 99, -1)], [0, 0, 1, 1, 2, 2]],
    ids=["shuffled", "a straggler", "backward passes", "each twice"],
)
def test_steps_in_another_order_hide_no_row_and_the_later_of_two_counts(server, steps):
    with mc.run() as run:
        for at, step in enumerate(steps):
            mc.snapshot("x", float(at), step)

    assert current(run) == {0: {step: at for at, step in enumerate(steps)}}
    assert not mc.open_run(run.url, raw=True)["x"]["attempt"].any()


@each_path
@pytest.mark.parametrize("unroll", [1, True])
def test_a_compiled_sampler_that_is_run_again_with_fewer_chains_and_draws(server, compiled, unroll):
    def fit(starts, length):
        step = lambda x, i: (jnp.sin(mc.snapshot("posterior", x, i)) * 0 + x, None)
        one = lambda x: lax.scan(step, x, jnp.arange(length), unroll=unroll)[0]
        return jax.block_until_ready(compiled(jax.vmap(one))(starts))

    with mc.run() as run:
        fit(jnp.zeros((4, 500)), 50)
        fit(jnp.full((2, 500), 5.0), 45)

    (draws,) = (each.values for each in mc.to_arviz(run.url).posterior.data_vars.values())
    assert (draws.shape, set(draws.ravel())) == ((2, 45, 500), {5})


def test_a_row_from_python_that_a_compiled_loop_has_overtaken_starts_nothing(server):
    with mc.run() as run:
        lax.map(lambda i: mc.snapshot("x", jnp.float32(1), i), jnp.arange(1, 100))
        run.flush()
        mc.snapshot("x", np.float32(2), 0)

    assert current(run) == {0: {0: 2} | dict.fromkeys(range(1, 100), 1)}


def test_chains_that_run_in_turn_start_over_by_themselves(server):
    with mc.run() as run:
        for chain in range(3):
            loop(range(6), 0.0, chain=chain)  # a warm-up under the same name
            loop(range(4), 1.0, chain=chain)
        loop(range(2), 2.0, chain=1)

    whole = dict.fromkeys(range(4), 1)
    assert current(run) == {0: whole, 1: {0: 2, 1: 2}, 2: whole}


@pytest.mark.parametrize("second", [[0, 1], [1, 0]], ids=["in turn", "devices out of step"])
def test_chains_that_are_run_again_one_by_one_replace_them_all(server, second):
    with mc.run() as run:
        for chain in range(3):
            loop(range(6), 1.0, chain=chain)
        for chain in second:
            loop(range(2), 2.0, chain=chain)

    assert current(run) == {0: {0: 2, 1: 2}, 1: {0: 2, 1: 2}}


def test_a_chain_that_goes_on_keeps_its_rows_when_the_first_starts_over(server):
    with mc.run() as run:
        for t in range(9):
            mc.snapshot("x", np.full(2, t), np.array([t % 4, t]), chain=np.arange(2))

    assert current(run) == {0: {0: 8}, 1: {t: t for t in range(9)}}


def test_a_resume_at_a_later_chain_keeps_the_chains_that_were_done(server):
    with mc.run() as run:
        loop(range(3), 1.0, chain=0)
        loop(range(2), 1.0, chain=1)
    with mc.run(resume=run.id):
        loop(range(3), 2.0, chain=1)

    assert current(run) == {0: dict.fromkeys(range(3), 1), 1: dict.fromkeys(range(3), 2)}


def layer(h, w, i):
    return mc.snapshot("x", h * w, i)


def in_a_scan(h, i):
    return lax.scan(lambda h, w: (layer(h, w, i), None), h, jnp.arange(1.0, 4))[0]


def unrolled(h, i, layer=layer):
    for w in (1.0, 2.0, 3.0):
        h = layer(h, w, i)
    return h


@each_path
@pytest.mark.parametrize(
    "layers",
    [in_a_scan, unrolled, lambda h, i: unrolled(h, i, jax.jit(layer))],
    ids=["scan", "unrolled", "jits"],
)
def test_the_rows_of_one_call_all_count_and_a_second_call_replaces_them(server, compiled, layers):
    step = compiled(lambda h, i: layers(h, i))

    with mc.run() as run:
        for h, i in [(9.0, 0), (1.0, 0), (2.0, 1), (7.0, 2), (3.0, 2)]:
            step(h, i).block_until_ready()

    # XLA may run functions that are jitted apart in any order.
    order = list if layers in (in_a_scan, unrolled) else sorted
    assert [order(each) for each in current(run)[0].values()] == [[1, 2, 6], [2, 4, 12], [3, 6, 18]]
    assert mc.open_run(run.url)["x"]["value"].dims == ("chain", "step", "repeat")
    assert Stored(server.store / run.id).attrs["commit"]["results"] == {"x": [9, 3, 9]}


@pytest.mark.parametrize("size", [1000, 50_000], ids=["packed", "read where it lies"])
@pytest.mark.parametrize("step", [0, None], ids=["repeats", "counted"])
def test_the_snapshots_of_one_name_come_in_the_order_in_which_they_were_written(record, step, size):
    @jax.jit
    def layers(x, skipped):
        for at in range(20):
            mc.snapshot("x", (at, x), step, when=at != skipped)
            x = jnp.sin(x)
        return x

    stored = record(layers, jnp.ones(size), 7)

    assert stored["x"].leaves["0"].tolist() == [*range(7), *range(8, 20)]


@each_path
def test_a_step_that_is_called_twice_has_no_repeats(server, compiled):
    step = compiled(jax.vmap(lambda x, i: mc.snapshot("x", x, i), (0, None)))

    with mc.run() as run:
        for x, i in [(9.0, 0), (1.0, 0), (2.0, 1)]:
            step(jnp.full(2, x), i).block_until_ready()

    assert current(run) == {0: {0: 1, 1: 2}, 1: {0: 1, 1: 2}}


@each_path
def test_every_episode_of_parallel_environments_counts(server, compiled):
    done = np.random.default_rng(0).random((8, 10, 16)) < 0.2
    returns = np.arange(done.size, dtype=np.float32).reshape(done.shape)

    def environment(done, returns):
        def update(_, given):
            tick = lambda _, at: (None, mc.snapshot("x", at[1], given[0], when=at[0]))
            return lax.scan(tick, None, given[1:])

        return lax.scan(update, None, (jnp.arange(10), done, returns))

    with mc.run() as run:
        compiled(jax.vmap(environment))(done, returns)

    assert current(run) == {
        env: {u: returns[env, u][done[env, u]].tolist() for u in range(10) if done[env, u].any()}
        for env in range(8)
    }


def test_draws_keep_the_last_row_of_a_step(server):
    def sweep(i):
        for name in ("posterior", "state"):
            lax.scan(lambda _, x, name=name: (None, mc.snapshot(name, x, i)), None, jnp.arange(3.0))

    with mc.run() as run:
        lax.map(sweep, jnp.arange(2))
        mc.describe("state", draws=True)

    assert current(run, "posterior") == current(run, "state") == {0: {0: 2, 1: 2}}


def test_a_loss_is_judged_by_the_mean_of_its_microbatches(server):
    def step(i):
        losses = jnp.stack([jnp.exp(-i / 20) + jnp.exp(i / 10 - 12), jnp.exp(-i / 20)])
        lax.map(lambda loss: mc.snapshot("loss", loss, i), losses)

    with mc.run() as run:
        lax.map(step, jnp.arange(200))

    assert [each.kind for each in mc.findings(run.url)] == ["blow_up"]


def test_a_nan_in_any_repeat_is_found(server):
    def step(i):
        values = jnp.array([1.0, jnp.where(i < 7, 1.0, jnp.nan), 1.0])
        lax.map(lambda x: mc.snapshot("x", x, i), values)

    with mc.run() as run:
        lax.map(step, jnp.arange(10))

    assert [(each.kind, each.step) for each in mc.findings(run.url)] == [("non_finite", 7)]
