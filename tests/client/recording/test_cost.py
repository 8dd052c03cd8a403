import numpy as np
import pytest

from monitor_client.recording.cost import Cost, Dispatch
from monitor_client.recording.packed import CallSite


def cost_of(step_seconds, kind="rows"):
    cost = Cost()
    for step in range(int(2 / step_seconds)):
        now = step * step_seconds
        cost.add(kind, "dear", "io", now, now + 20e-6)
        if step % 100 == 0:
            cost.add("progress", "cheap", "io", now + 20e-6, now + 20e-6)
    return cost


def test_a_cheap_monitor_gets_no_hint():
    cost = cost_of(0.015)

    assert (cost.share, cost.hint()) == (pytest.approx(0.01, rel=0.1), None)


def test_a_dear_one_is_told_the_series_and_the_remedy():
    assert "50% of the loop's time, most for the series 'dear'. Wrap" in cost_of(300e-6).hint()
    assert "Pass step=" in cost_of(300e-6, "counted").hint()


def test_monitoring_is_never_said_to_take_all_of_the_time():
    assert "99% of the loop's time" in cost_of(100e-6).hint()


def share_of_dispatch(names, calls_apart, stride=100):
    cost = Cost()
    for row in range(3):
        for name in names:
            site = CallSite("rows", name, (), calls_apart=calls_apart)
            cost.add_dispatch(site, np.uint32([[row * stride, 0, 0, 1]]), Dispatch(100, False))
            cost.add("rows", name, "io", 100 * row, 100 * row)
    return cost.share


@pytest.fixture
def steady_pace(monkeypatch):
    monkeypatch.setattr("monitor_client.recording.cost._pace", lambda: 1.0)


@pytest.mark.usefixtures("steady_pace")
def test_dispatch_counts_once_for_each_call_from_python_whatever_the_step_counts():
    alone = share_of_dispatch("a", 100)

    assert alone > 100 * share_of_dispatch("a", 0)
    assert share_of_dispatch("ab", 100) == pytest.approx(alone, rel=0.02)
    assert share_of_dispatch("a", 100, stride=10**6) == alone


def test_a_plain_snapshot_in_a_step_from_python_is_told_to_buffer_although_it_seldom_fires(script):
    code = """
        import itertools, time
        step = jax.jit(lambda xs, i: mc.snapshot("x", xs[0], i, every=50) is None or xs)
        xs, end = step([jnp.ones(1)] * 50, 0), time.monotonic() + 2.5
        for i in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(1)):
            xs = step(xs, i)
    """

    assert script(code).finish().stderr.count("Call mc.buffered(jax.jit(step))") == 1


def test_a_loop_that_does_nothing_but_record_gets_one_hint(script, server):
    code = """
        import time
        loop = jax.jit(lambda: jax.lax.fori_loop(0, 500, lambda i, x: mc.snapshot("hot", x, i), 0))
        loop()
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            loop()
    """
    client = script(code).finish()

    (hint,) = (line for line in client.stderr.splitlines() if "hint" in line)
    assert "'hot'" in hint
    assert "mc.buffered" in hint
    assert 0 < server.run(client.run_id)["cost"] <= 1
