import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monitor_core.protocol import limits
from monitor_core.protocol.system import Compilation, Sample, System


def test_a_long_run_keeps_samples_from_all_of_its_time():
    kept = System()
    for second in range(1_000):
        kept |= System(samples=[Sample(second, second, 0.1, 1, None)])
    times = [each.wall_time for each in kept.samples]
    assert (len(times), times[0], times[-1]) == (limits.SYSTEM_SAMPLES, 0, 999)
    assert np.diff(times).max() <= 3 * 1_000 / limits.SYSTEM_SAMPLES


@given(st.lists(st.integers(0, 399), max_size=6))
def test_the_longest_compilations_are_kept_however_they_are_sent(cuts):
    every = [Compilation(at, None, "f", at * 7 % 400, "") for at in range(400)]
    kept, ends = System(), sorted({0, 200, 400, *cuts})
    for start, stop in itertools.pairwise(ends):
        sent = System.model_validate_json(System(compilations=every[start:stop]).model_dump_json())
        kept = kept | sent | sent
    assert kept.compilations == tuple(x for x in every if x.seconds >= 400 - limits.COMPILATIONS)
