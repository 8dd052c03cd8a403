import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monitor_core.analysis.current import chain_ranges
from monitor_core.protocol import admission
from monitor_core.protocol.layout import CHAIN

from harness import wire

IDS = st.lists(st.integers(-5, 20) | st.just(2**31 - 1), min_size=1, max_size=8)


@given(st.lists(IDS, max_size=6), st.integers(0, 12))
def test_ranges_list_the_chains_that_were_kept_and_stay_within_the_limit(blocks, limit):
    ranges, seen = [], set()
    for ids in blocks:
        room = limit - admission.gaps(ranges)
        block = wire.block([0] * len(ids), chain=np.int32(ids))
        ranges, kept = admission.admit(ranges, block, lambda room=room: room)

        fits = len(chain_ranges(np.array(sorted({*seen, *ids})))) <= limit + 1
        assert set(kept.columns[CHAIN].tolist()) >= (set(ids) if fits else seen & set(ids))
        seen |= set(kept.columns[CHAIN].tolist())
        assert ranges == chain_ranges(np.array(sorted(seen)))
        assert admission.gaps(ranges) <= limit
