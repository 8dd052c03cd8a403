import numpy as np
import pytest

from monitor_core.store.record import FrozenRun
from monitor_server.diagnostics.cache import Cache, Outlines

from harness.memory import Table

STEPS = np.concatenate([np.arange(100_000), np.arange(60_000, 60_010)])


@pytest.fixture
def cuts(tmp_path):
    """Of the first ``count`` rows, as a new reader finds them, and the steps that it read."""
    table = Table(STEPS, 0, np.arange(len(STEPS)) >= 100_000, np.ones(len(STEPS)))

    def find(count=None):
        rows, chains = {"x": table.rows(count)}, {"x": [(0, 0)]}
        run = FrozenRun("id", "running", 0, 0, 1, rows, chains, {}, {}, frozenset(), 0)
        table.steps_read = 0
        return Outlines(Cache(tmp_path, 0)).current(run)["x"].cuts.step.tolist(), table.steps_read

    return find


def test_a_long_series_is_read_once(cuts):
    assert [cuts(100_000), cuts()] == [([], 100_000), ([60_000], 10)]


def test_an_earlier_moment_does_not_see_later_rows(cuts):
    assert [cuts()[0], cuts(100_000)[0]] == [[60_000], []]


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_outline_is_made_anew(cuts, tmp_path, kept):
    before = cuts()
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:kept])

    assert cuts() == before
