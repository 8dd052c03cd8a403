import math

import pytest

from monitor_client.recording.hint import Hint
from monitor_client.recording.packed import CallSite, CompiledSite


def hint_for(rate, kind="rows", runs=math.inf, seconds=3):
    hint, site = Hint(), CallSite(kind, "hot", (), compiled=CompiledSite(None, 0, runs, 1, 0))
    for call in range(int(seconds * rate)):
        hint.count(site, call / rate)
    return hint.text


@pytest.mark.parametrize(
    "loop",
    [{"rate": 1000}, {"rate": 5000, "runs": 1}, {"rate": 5000, "seconds": 0.9}],
    ids=["slow", "called from Python", "soon over"],
)
def test_only_a_fast_compiled_loop_that_lasts_gets_a_hint(loop):
    assert hint_for(**loop) is None


def test_the_hint_has_the_series_the_count_and_the_remedy():
    assert "the series 'hot' made 4,096 calls to the host in one second" in hint_for(4096)
    assert "Pass step=" in hint_for(4096, "counted")


def test_a_loop_that_does_nothing_but_record_gets_one_hint(script):
    code = """
        import time
        from monitor_client.recording import hint
        hint._CALLBACKS = 20  # however busy the machine is
        loop = jax.jit(lambda: jax.lax.fori_loop(0, 500, lambda i, x: mc.snapshot("hot", x, i), 0))
        loop()
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            loop()
    """

    (hint,) = (line for line in script(code).finish().stderr.splitlines() if "hint:" in line)

    assert "'hot'" in hint
    assert "mc.buffered" in hint
