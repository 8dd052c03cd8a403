import pytest

from monitor_client.recording.cost import Cost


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
