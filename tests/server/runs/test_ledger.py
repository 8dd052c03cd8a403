import itertools

import numpy as np
import pytest

from monitor_core.protocol import limits
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.layout import ATTEMPT, STEP
from monitor_core.protocol.messages import Controls, Origin, Process
from monitor_core.protocol.records import Bar, Ending, FrameMetadata

from harness import wire

STOP = Controls(stop=True)


def add_writer(ledger, index=None, **fields):
    """With an index, as that process of one job."""
    process = None if index is None else Process(job="job", index=index)
    hello = wire.hello("run", **fields)
    ledger.add_writer(hello.model_copy(update={"origin": Origin(started=0, process=process)}))
    return hello.writer


def send(ledger, writer, *blocks, **news):
    number = ledger.record.commit.writers[writer].frame + 1
    ledger.accept(writer, Frame(number, blocks, FrameMetadata(**news)), 0)


def report(ledger, writer, chains, pass_number):
    state = {"name": "x", "done": 1, "total": 2, "rate": None, "pass_number": pass_number}
    send(ledger, writer, bars=[Bar(chain=chain, **state) for chain in chains])


def passes(ledger):
    return {chain: bar.pass_number for chain, bar in ledger.record.bars["x"].items()}


@pytest.mark.parametrize("limited", [True, False])
def test_a_writer_is_held_to_the_limits_on_gaps_and_bars(ledger, monkeypatch, limited):
    for name, value in {"CHAIN_GAPS": 3, "BAR_NAMES": 2, "BARS": 3}.items():
        monkeypatch.setattr(limits, name, value)
    ids = [[0, 1, 2, 10], [20, 30, 40, 10], [3, 4]]
    blocks = tuple(wire.block([0] * len(each), chain=np.int32(each)) for each in ids)
    state = {"done": 1, "total": 2, "rate": None}
    keys = [("a", 0), ("b", 0), ("c", 0), ("a", 1), ("a", 2)]
    bars = [Bar(name=name, chain=chain, **state) for name, chain in keys]

    ledger.accept(add_writer(ledger), Frame(1, blocks, FrameMetadata(bars=bars)), 0, limited)

    series, extra = ledger.record.commit.series["x"], not limited
    assert series.chains == [(0, 4), (10, 10), (20, 20), (30, 30), *[(40, 40)] * extra]
    assert (series.rows, ledger.record.dropped) == (9 + extra, 1 - extra)
    kept = {(name, chain) for name, chains in ledger.record.bars.items() for chain in chains}
    assert kept == (set(keys) if extra else {("a", 0), ("b", 0), ("a", 1)})
    assert len(ledger.exceeded) == 3 * limited


def test_a_frame_counts_once_and_is_acknowledged_only_when_its_commit_has_settled(ledger):
    writer, frame = add_writer(ledger), Frame(1, (wire.block([0, 1]),), FrameMetadata())
    ledger.accept(writer, frame, 0)
    ledger.accept(writer, frame, 0)
    pending = ledger.pending()
    send(ledger, writer, wire.block([2]))
    assert ledger.acked(writer) == 0
    assert ledger.rows("x").between(STEP, 0, 3).tolist() == [0, 1, 2]

    ledger.settle(pending)

    rows = ledger.rows("x")
    assert (ledger.acked(writer), rows.committed, rows.count, ledger.dirty) == (1, 2, 3, True)


def test_a_resumed_run_has_a_later_attempt_and_the_earlier_writer_cannot_end_it(ledger):
    first, second = add_writer(ledger), add_writer(ledger, resumed=True)
    send(ledger, second, wire.block([0]))
    send(ledger, first, wire.block([0]), ending=wire.FINISHED)

    assert ledger.rows("x").between(ATTEMPT, 0, 2).tolist() == [1, 0]
    assert ledger.record.status == "running"


def test_a_job_ends_when_all_its_processes_have_and_as_the_worst_of_them(ledger):
    first, second = add_writer(ledger, 0), add_writer(ledger, 1)
    send(ledger, first, ending=Ending(status="failed", error="why"))
    assert ledger.record.status == "running"

    send(ledger, second, ending=wire.FINISHED)
    assert (ledger.record.status, ledger.record.error) == ("failed", "why")


def test_controls_reach_a_process_that_comes_late_but_not_a_writer_that_resumes(ledger):
    early = add_writer(ledger, 0)
    ledger.ask(STOP)
    late, resuming = add_writer(ledger, 1), add_writer(ledger, resumed=True)

    found = [ledger.record.commit.writers[each].controls for each in (early, late, resuming)]
    assert found == [STOP, STOP, Controls()]


def test_a_later_pass_drops_the_bars_of_earlier_ones(ledger):
    writer = add_writer(ledger)
    report(ledger, writer, range(4), 0)
    report(ledger, writer, [0], 2)
    report(ledger, writer, [1], 2)
    assert passes(ledger) == {0: 2, 1: 2}


@pytest.mark.parametrize("order", sorted(set(itertools.permutations([0, 0, 1, 1]))))
@pytest.mark.parametrize("counts", [(4, 2), (2, 4)])
def test_a_jobs_refit_has_its_own_bars_in_whatever_order_the_frames_come(ledger, counts, order):
    writers = [add_writer(ledger, index) for index in range(2)]
    fits = [enumerate(counts) for _ in writers]
    for index in order:
        number, count = next(fits[index])
        report(ledger, writers[index], range(index * count, (index + 1) * count), number)

    assert passes(ledger) == dict.fromkeys(range(2 * counts[1]), 1)


def test_a_process_that_has_made_fewer_passes_keeps_its_bar(ledger):
    ahead, behind = add_writer(ledger, 0), add_writer(ledger, 1)
    report(ledger, ahead, [0], 1)
    report(ledger, behind, [1], 0)
    report(ledger, ahead, [0], 1)
    assert passes(ledger) == {0: 1, 1: 0}
