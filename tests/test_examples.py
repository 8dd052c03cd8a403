"""The examples and docstrings, run as a user would run them."""

import doctest
import operator

import numpy as np
import pytest

import monitor_client as mc

from harness.processes import ROOT, Process
from harness.stored import Stored


@pytest.fixture
def example(tmp_path, server, spool):
    def run(name, *arguments, **settings):
        code = (ROOT / "examples" / f"{name}.py").read_text()
        process = Process(
            tmp_path / f"{name}.py", code, *arguments, url=server.url, spool=spool, **settings
        ).finish()
        process.kill()
        return process

    return run


def test_a_tensor_is_saved_from_inside_a_model_with_varying_batches(example, server):
    stored = Stored(server.store / example("inside_a_model").run_id)

    even, odd = stored.siblings("hidden")
    assert (even.value.shape, odd.value.shape) == ((10, 32, 16), (10, 8, 16))
    assert (even.step.tolist(), odd.step.tolist()) == ([*range(0, 100, 10)], [*range(5, 100, 10)])
    assert stored["hidden mean"].step.tolist() == list(range(0, 100, 5))
    assert stored["hidden mean"].value[::2] == pytest.approx(even.value.mean(axis=1), abs=1e-6)


def test_a_padded_batch_is_traced_to_its_line_and_can_be_loaded(example):
    lines = (ROOT / "examples" / "padded_batch.py").read_text().splitlines()

    process = example("padded_batch")

    line = next(at for at, text in enumerate(lines, 1) if "jnp.sqrt" in text)
    assert process.stdout == f"line {line}\nfinite: True False\n"


@pytest.mark.thorough
def test_each_kind_of_loop_shows_its_iterations_on_each_call(example, server):
    process = example("iteration_number")

    stored, bars = Stored(server.store / process.run_id), server.run(process.run_id)["progress"]
    for name in ("python", "unrolled", "scan"):
        steps = stored[name].step.tolist()
        assert sorted(steps[:10]) == sorted(steps[10:]) == list(range(0, 100, 10))
        assert stored[name].sorted().value == pytest.approx(stored["scan"].sorted().value)
        assert bars[name] == {"done": 100, "total": 100}
    assert bars["uneven"] == {"done": 103, "total": 103}
    assert "103/103" in process.stderr


def test_is_traced_tells_the_two_calls_apart(example):
    assert [line.split(":")[0] for line in example("is_traced").stdout.splitlines()] == [
        *["concrete", "traced"]
    ]


def test_each_mistake_names_its_cause(example):
    messages = example("mistakes").stdout.strip().split("\n\n")

    causes = ["'activation'", "'method'", "name is traced", "every is 0", "step is", "step has"]
    assert all(cause in message for cause, message in zip(causes, messages, strict=True))


def test_static_argnames_fixes_a_shape_that_depends_on_a_value(example, server):
    process = example("static_values")

    assert "cannot be traced" in process.stdout
    rows = Stored(server.store / process.run_id)["largest"]
    assert rows.value.tolist() == [[9, 8, 7], [11, 10, 9], [13, 12, 11]]


@pytest.mark.thorough
def test_numpyro_s_draws_reach_arviz(example, server):
    process = example("numpyro_fit")

    tree = mc.open_run(server.store / process.run_id)
    assert "theta[H]" in process.stdout
    assert float(tree["posterior"]["mu"].mean()) == pytest.approx(4.4, abs=0.5)
    assert tree["svi.loss"].sizes["step"] == 1_000


@pytest.mark.thorough
def test_blackjax_s_warm_up_and_draws_are_stored_for_each_chain(example, server):
    tree = mc.open_run(server.store / example("blackjax_fit").run_id)

    assert tree["warmup_posterior"]["weights"].shape == (4, 300, 5)
    assert tree["posterior"]["weights"].shape == (4, 500, 5)
    tuned = tree["sample_stats"]["step_size"].values
    assert len(np.unique(tuned)) == 4


@pytest.mark.thorough
def test_optax_s_parameters_and_gradients_are_stored(example, server):
    process = example("optax_training")

    stored = Stored(server.store / process.run_id)
    assert stored.names == ["grads", "params", "updates"]
    assert stored["grads"].leaves["hidden"].shape == (15, 64, 32)
    assert float(process.stdout.split()[-1]) < 0.1


def test_a_solver_s_path_ends_at_the_published_estimates(example, server):
    path = Stored(server.store / example("watch_a_solver").run_id)["fit"].leaves

    assert (path["top"][-1], path["half"][-1]) == pytest.approx((212.7, 0.0641), rel=1e-3)


@pytest.mark.thorough
def test_netket_s_activations_are_stored_and_its_result_is_unchanged(example, server):
    process = example("netket_activations")

    stored = Stored(server.store / process.run_id)
    assert stored["hidden"].value.shape[1:] == (16, 8)
    assert stored["hidden"].step.tolist() == list(range(0, 100 * len(stored["hidden"].step), 100))
    assert len(stored["hidden"].step) > len(stored["energy"].step) == 40
    assert stored["energy"].value[-1] == pytest.approx(-7.727, rel=0.03)  # the exact ground state
    assert process.stdout == example("netket_activations", disabled=1).stdout


def test_a_sweep_of_agents_records_only_finished_episodes_and_names_its_best_rate(example, server):
    run_id = example("rl_sweep").run_id

    returns = mc.open_run(server.store / run_id)["episode_return"]
    assert returns.sizes["chain"] == 32
    # Each step of each environment is in one episode, but for those that are still going.
    played = returns["value"].sum(["step", "repeat"]).values
    assert ((played > 8 * (3000 - 100)) & (played <= 8 * 3000)).all()
    assert mc.list_runs(f"id={run_id}").loc[run_id, "best"] == "lr=10.0"


def test_a_finding_prunes_a_trial_of_optuna(example, server):
    assert example("optuna_study").stdout == "{'lr': 0.1}\n"

    trials = mc.list_runs("name=study").sort_values("config.lr")
    assert trials["status"].tolist() == ["finished", "finished", "stopped"]
    assert server.run(trials.index[-1])["stop_reason"]


def test_each_job_of_a_hydra_multirun_is_a_run(example, tmp_path):
    example("hydra_multirun", "-m", "+lr=0.01,0.1", "+seed=0,1", f"hydra.sweep.dir={tmp_path}")

    jobs = mc.list_runs("name=multirun")
    assert jobs.groupby("config.lr")["loss"].mean().idxmin() == 0.1
    assert sorted(jobs["config.seed"]) == [0, 0, 1, 1]


def test_a_lone_script_reads_back_what_its_own_server_stored(example):
    assert float(example("lone_script").stdout.split()[-1]) == pytest.approx(4.228, abs=1e-3)


# The others turn on x64, so their own tests run their examples, in another process.
LIBRARIES = ("blackjax", "numpyro", "optax")
PUBLIC = [name for name in mc.__all__ if name != "integrations"] + [
    f"integrations.{library}.{name}"
    for library in LIBRARIES
    for name in getattr(mc.integrations, library).__all__
]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name):
    own, *of_methods = doctest.DocTestFinder().find(operator.attrgetter(name)(mc), globs={})

    with mc.run():
        results = [doctest.DocTestRunner().run(test) for test in (own, *of_methods)]

    assert results[0].attempted > 1
    assert sum(result.failed for result in results) == 0
