"""Two real processes of one jax.distributed job, with two CPU devices each."""

import re
import textwrap

import numpy as np
import pytest

from harness.processes import cli, free_port, until
from harness.stored import Stored

JOIN = """
import sys
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
address, me = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = Mesh(jax.devices(), ("d",))
def spread(x, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)
"""

EVERY_WAY = """
def loop(name, x):
    def step(x, i):
        mc.snapshot(name, x, i)
        return x + 1, None
    return jax.lax.scan(step, x, jnp.arange(3))[0]

def per_device(name, mesh, x, wrap=lambda f: f):
    each = wrap(lambda x: loop(name, x))
    return jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P("d"), out_specs=P("d")))(x)

whole, own = np.arange(8.0, dtype="f4"), np.arange(2.0, dtype="f4") + 2 * me
with mc.run(f"job of {me}", config={"me": me}) as run:
    print("id", run.id)
    for result in [
        jax.jit(lambda x: loop("sharded", x))(spread(whole, "d")),
        jax.jit(lambda x: loop("replicated", x))(spread(whole)),
        jax.jit(lambda x: loop("large", x))(spread(np.arange(2.0**16, dtype="f4"), "d")),
        jax.jit(jax.vmap(lambda x: loop("sharded lanes", x)))(spread(whole[:4], "d")),
        per_device("shard_map", mesh, spread(whole[:4], "d")),
        per_device("buffered shard_map", mesh, spread(whole[:4], "d"), mc.buffered),
        per_device("local shard_map", Mesh(jax.local_devices(), ("d",)), own),
        jax.pmap(lambda x: loop("pmap", x))(own),
        jax.jit(jax.vmap(lambda x: loop("local lanes", x)))(own),
        jax.jit(mc.buffered(jax.vmap(lambda x: loop("buffered lanes", x))))(own),
        jax.vmap(jax.grad(lambda x: loop("unjitted grad lanes", x)))(own),
    ]:
        jax.block_until_ready(result)
    mc.snapshot("eager sharded", spread(whole, "d"), 0)
    mc.snapshot("eager replicated", spread(whole), 0)
    mc.snapshot("eager own", me, 0)
    mc.snapshot("by hand", me, 0, chain=7 + me)
with mc.run("second") as run:
    print("id", run.id)
    mc.snapshot("x", me, 0)
"""


@pytest.fixture
def job(script):
    def start(code, **settings):
        port = free_port()
        return [script(JOIN + textwrap.dedent(code), port, me, **settings) for me in (0, 1)]

    return start


def test_the_processes_of_a_job_write_one_run_with_each_value_once(job, server):
    processes = [process.finish() for process in job(EVERY_WAY)]
    ids = [re.findall(r"id (\S+)", process.stdout) for process in processes]

    assert ids[0] == ids[1]
    assert not any("jax-monitor: warning" in process.stderr for process in processes)
    first, second = (Stored(server.store / run_id) for run_id in ids[0])
    assert [first.attrs[key] for key in ("name", "config", "status")] == [
        "job of 0",
        {"me": 0},
        "finished",
    ]
    for name, size in [("sharded", 8), ("replicated", 8), ("large", 2**16)]:
        rows = first[name].sorted()
        assert rows.keys == [(0, 0), (0, 1), (0, 2)], name
        assert np.array_equal(rows.value, np.arange(size) + rows.step[:, None]), name
    for name in [name for name in first.names if re.search("map|lanes", name)]:
        rows = first[name].sorted()
        assert rows.keys == [(chain, step) for chain in range(4) for step in range(3)], name
        assert np.array_equal(rows.value.ravel(), rows.chain + rows.step), name
        assert not rows.attempt.any()
    assert len(first.names) == 15
    for name in ("eager sharded", "eager replicated"):
        assert (first[name].keys, first[name].value.tolist()) == ([(0, 0)], [list(range(8))])
    assert first["eager own"].sorted().keys == second["x"].sorted().keys == [(0, 0), (1, 0)]
    assert first["by hand"].sorted().keys == [(7, 0), (8, 0)]


def test_jobs_that_run_at_once_without_a_server_come_to_a_run_each(job, new_server, spool):
    server = new_server()
    code = """
        if me == 0:
            mc.run(sys.argv[1])
        mc.snapshot("port", int(sys.argv[1]), 0)
    """
    for process in job(code, url=server.url) + job(code, url=server.url):
        process.finish()

    assert cli("sync", url=server.start().url, spool=spool).returncode == 0

    assert [run["status"] for run in server.runs()] == ["finished"] * 2
    for run in server.runs():
        rows = Stored(server.store / run["id"])["port"].sorted()
        assert (rows.chain.tolist(), rows.value.tolist()) == ([0, 1], [int(run["name"])] * 2)


def test_the_page_shows_who_lags_and_a_stop_ends_every_process(job, server):
    processes = job("""
        import itertools, time
        together = jax.jit(lambda x: (x.sum() > 0) & mc.should_stop())
        for step in itertools.count():
            mc.snapshot("x", me, step if me == 0 else 0)
            if together(spread(np.ones(4, "f4"), "d")):
                break
            time.sleep(0.02)
        while not mc.should_stop():
            time.sleep(0.02)
        print("stopped at", step)
    """)
    (run_id,) = {process.run_id for process in processes}

    def shown():
        found = server.run(run_id)["processes"]
        return len(found) == 2 and found[1]["lag"] > 0.5 and found

    ahead, behind = until(shown)
    assert (ahead["index"], ahead["lag"], behind["index"]) == (0, 0, 1)
    assert all(each["connected"] and each["rows"] and each["host"] for each in (ahead, behind))

    assert server.http.post(f"/api/runs/{run_id}/stop").status_code == 202
    assert len({re.search(r"at \d+", process.finish().stdout)[0] for process in processes}) == 1
    assert server.run(run_id)["status"] == "stopped"


@pytest.mark.thorough
def test_numpyro_s_chains_are_numbered_over_the_processes(job, server):
    processes = job("""
        from numpyro.infer import MCMC, SA
        from monitor_client.integrations.numpyro import monitor
        options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(SA(potential_fn=lambda x: x**2), num_warmup=0, num_samples=3, **options)
        with mc.run() as run:
            monitor(mcmc).run(jax.random.key(me), init_params=jnp.zeros(2))
        print("id", run.id)
    """)

    (run_id,) = {process.finish().expect(r"id (\S+)")[1] for process in processes}
    assert Stored(server.store / run_id)["posterior"].sorted().chain[::3].tolist() == [0, 1, 2, 3]


@pytest.mark.thorough
@pytest.mark.parametrize("bar", [False, True])
def test_a_request_stops_a_fit_of_sharded_data_in_every_process(job, server, bar):
    processes = job(f"""
        import numpyro, numpyro.distributions as dist
        from numpyro.infer import HMC, MCMC
        def model(x):
            numpyro.sample("x", dist.Normal(numpyro.sample("loc", dist.Normal())), obs=x)
        mcmc = MCMC(HMC(model), num_warmup=0, num_samples=500_000, jit_model_args=True)
        mcmc.progress_bar = {bar}
        try:
            with mc.run():
                data = spread(np.arange(8.0, dtype="f4"), "d")
                mc.integrations.numpyro.monitor(mcmc).run(jax.random.key(0), data)
        except mc.Stopped:
            print("stopped")
    """)
    server.await_run(run_id := processes[0].run_id, stoppable=True)

    server.http.post(f"/api/runs/{run_id}/stop")

    assert [process.finish().stdout.split()[-1] for process in processes] == ["stopped"] * 2
    assert server.run(run_id)["status"] == "stopped"
