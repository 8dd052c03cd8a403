import numpy as np
import pytest

from monitor_core.analysis import finish
from monitor_core.analysis.draws import Draws, Stretch

from harness import memory, runs


@pytest.mark.parametrize(
    ("chains", "all_chains", "taken"),
    [
        ([range(9), range(9), range(2)], False, [range(9)] * 2),
        ([range(9), range(9), range(2)], True, [range(2)] * 3),
        ([range(9), range(8)], False, [range(8)] * 2),
        ([range(9), range(2, 10)], False, [range(2, 9)] * 2),
        ([range(5), range(5, 9)], False, [range(4), range(5, 9)]),
    ],
    ids=["barely begun", "all chains", "nearly equal", "shared steps", "one count of steps"],
)
def test_ragged_chains_are_made_a_rectangle(chains, all_chains, taken):
    blocks = (runs.rows(own, np.array(own), chain=chain) for chain, own in enumerate(chains))
    wanted = Stretch(0, 0, 1)

    draws = finish(Draws.of(memory.run(*blocks)["x"], None, [wanted], all_chains))

    assert finish(draws.read(wanted))[0].tolist() == list(map(list, taken))
