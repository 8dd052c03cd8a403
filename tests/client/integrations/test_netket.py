"""NetKet turns on 64 bits for its whole process, so each case is a script."""

from importlib.util import find_spec

import httpx
import pytest

import monitor_client as mc

from harness.cases import thorough
from harness.processes import ROOT

pytestmark = pytest.mark.skipif(not find_spec("netket"), reason="NetKet is not installed")

PRELUDE = """
import netket as nk
from monitor_client.integrations.netket import Logger

spins = nk.hilbert.Spin(1 / 2, 4)
ising = nk.operator.IsingJax(spins, nk.graph.Chain(4), h=1.0)
log = nk.logging.RuntimeLog()
"""


def stopped_once_going_on(script, server, code):
    process = script(PRELUDE + code)
    process.expect("going on")
    server.await_run(process.run_id, stoppable=True)
    httpx.post(f"{server.url}/api/runs/{process.run_id}/stop").raise_for_status()
    process.finish()
    return server.run(process.run_id)


def test_what_a_driver_logs_is_stored_and_a_stop_ends_its_run(script, server):
    code = """
state = nk.vqs.FullSumState(spins, nk.models.RBM(param_dtype=complex), seed=0)
driver = nk.driver.VMC(ising, nk.optimizer.Sgd(0.05), variational_state=state)

def comment(step, logged, driver):
    logged["comment"] = "a text"
    return True

with mc.run() as run:
    out, obs = [Logger("a"), log], {"twice": {"H": ising}}
    driver.run(6, out=out, obs=obs, step_size=2, show_progress=False)
    driver.run(2, out=out[0], callback=comment, show_progress=False)
    print("going on", flush=True)
    driver.run(10**7, out=out[0], show_progress=False)

tree = mc.open_run(run.url)
energy = tree["a.Energy"].to_dataset().sel(chain=0)
assert energy["step"].values.tolist() == list(range(driver.step_count))
assert np.array_equal((energy["mean"] + 1j * energy["mean_imag"])[:6], log["Energy"]["Mean"])
assert np.array_equal(energy["error_of_mean"][:6], log["Energy"]["Sigma"])
assert np.array_equal(energy["variance"][:6], log["Energy"]["Variance"])
assert np.array_equal(tree["a.twice"]["H.mean"][0], log["twice"]["H"]["Mean"].real)
assert sorted(tree) == ["a.Energy", "a.twice"]

import sys
sys.ps1 = ">>> "  # at a prompt, the driver swallows Ctrl-C

def interrupt(*_):
    raise KeyboardInterrupt

for more, status in [(0, "stopped"), (2, "finished")]:
    with mc.run() as run:
        driver.run(5, out=out[0], callback=interrupt, show_progress=False)
        if more:
            driver.run(more, out=out[0], show_progress=False)
    assert mc.open_run(run.url).attrs["status"] == status
"""
    run = stopped_once_going_on(script, server, code)

    assert run["status"] == "stopped"
    assert run["progress"]["a/steps"]["total"] in (8, 10**7 + 8)


@thorough
def test_a_time_evolution_is_recorded_and_stopped_and_an_early_end_fills_the_bar(script, server):
    code = """
import netket.experimental as nkx
state = nk.vqs.FullSumState(spins, nk.models.RBM(param_dtype=complex), seed=0)
descent = nk.driver.VMC(ising, nk.optimizer.Sgd(0.05), variational_state=state)
evolution = nkx.TDVP(ising, state, nkx.dynamics.Euler(2**-10))

with mc.run() as run:
    descent.run(100, out=Logger("a", every=3), callback=lambda step, *_: step < 8)
    evolution.run(4 * 2**-10, out=[Logger(), log], obs={"H": ising})
    print("going on", flush=True)
    evolution.run(10**4, out=Logger(), show_progress=False)

tree = mc.open_run(run.url)
assert tree["a.Energy"]["step"].values.tolist() == [0, 3, 6]
assert np.array_equal(tree["H"]["mean"][0, :5], log["H"]["Mean"].real)
assert np.array_equal(tree["t"]["value"][0], tree["t"]["step"] * 2**-10)
"""
    run = stopped_once_going_on(script, server, code)

    assert (run["status"], run["progress"]["a/steps"]) == ("stopped", {"done": 8, "total": 8})


@thorough
def test_the_example_finds_the_ground_state_and_is_judged_well(script, server):
    doctest = """
import doctest
assert doctest.testmod(mc.integrations.netket) == (0, 7)
"""
    code = (ROOT / "examples" / "netket_ground_state.py").read_text()
    process = script(f"{code}\nwith mc.run():\n    exec({doctest!r})").finish()

    url = f"{server.url}/runs/{process.run_id}"
    tree = mc.open_run(url)
    assert float(tree["Energy"]["mean"][0, -1]) == pytest.approx(-10.2517, rel=0.01)
    assert float(tree["Energy"]["mean"][0, -1]) == float(process.stdout.split()[-1])
    assert sorted(tree) == ["Energy", "acceptance", "magnetisation"]
    assert server.run(process.run_id)["progress"]["steps"]["done"] == 200
    health = httpx.get(url.replace("/runs", "/api/runs") + "/health?present=true", timeout=60)
    assert health.json()["verdict"] == "ok"
    assert script(code, disabled=1).finish().stdout == process.stdout
