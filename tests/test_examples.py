"""The examples and docstrings, run as a user would run them."""

import doctest
import inspect

import pytest

import monitor_client as mc

from harness.processes import ROOT, Process
from harness.stored import Stored


@pytest.fixture
def example(tmp_path, server, spool):
    def run(name):
        code = (ROOT / "examples" / f"{name}.py").read_text()
        process = Process(tmp_path / f"{name}.py", code, url=server.url, spool=spool).finish()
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


@pytest.mark.parametrize("name", [n for n in mc.__all__ if inspect.isfunction(getattr(mc, n))])
def test_each_public_function_has_an_example_that_runs(name):
    (test,) = doctest.DocTestFinder().find(getattr(mc, name), globs={})

    with mc.run():
        result = doctest.DocTestRunner().run(test)

    assert (result.failed, result.attempted > 1) == (0, True)
