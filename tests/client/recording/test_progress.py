import re

import numpy as np
import pytest

from monitor_client.recording.packed import MonitorTag
from monitor_client.recording.progress import Bars
from monitor_client.recording.terminal import Terminal

from harness import wire


def readings(steps, total=5):
    bars, seen = Bars(), []
    for step in steps:
        bars.update(wire.block([step], {"total": np.array([total])}))
        seen.append(bars.overall("x")[0])
    return seen


@pytest.mark.parametrize(
    ("steps", "done"),
    [
        ([0, 2, 1, 4, 3], [1, 3, 3, 5, 5]),
        ([4, 0, 2], [5, 5, 5]),
        ([0, 2, 4, 0, 2, 4], [1, 3, 5, 1, 3, 5]),
        ([4, 0, 2, 4, 0, 2], [5] * 6),
    ],
)
def test_a_bar_goes_back_only_when_its_loop_starts_again(steps, done):
    assert [bar.done for bar in readings(steps)] == done


def test_the_rate_is_iterations_a_second():
    assert [bar.rate for bar in readings([0, 10, 30, 70], 100)] == [None, 1, 1, 1]


def report(bars, chains, steps, total=3, tag=None, in_turn=False):
    pairs = [(step, chain) for step in steps for chain in chains]
    for step, chain in sorted(pairs, key=lambda pair: pair[1]) if in_turn else pairs:
        bars.update(wire.block([step], {"total": np.array([total])}, chain=chain), tag)


def shown(bars):
    assert bars.overall("x")[1] == len(bars.changed_bars())
    return {bar.chain: (bar.pass_number, bar.done) for bar in bars.changed_bars()}


@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("totals", [(3, 3, 3), (3, 5, 2), (1, 1, 1)])
@pytest.mark.parametrize("counts", [(4, 2, 1), (1, 4, 2), (2, 2, 2)])
def test_a_loop_that_is_run_again_has_only_its_own_chains(counts, totals, in_turn):
    bars = Bars()
    for number, (count, total) in enumerate(zip(counts, totals, strict=True)):
        report(bars, range(count), range(total), total, in_turn=in_turn)
        assert shown(bars) == dict.fromkeys(range(count), (number, total))


def test_chains_that_restart_out_of_step_share_a_pass_and_late_reports_join_none():
    bars = Bars()
    report(bars, range(4), [0, 1])
    report(bars, [0], [2, 0, 1])
    report(bars, [1, 2, 3], [2])
    assert shown(bars) == {0: (1, 2)}

    report(bars, [1], [0])
    assert shown(bars) == {0: (1, 2), 1: (1, 1)}


def test_chains_that_each_run_two_loops_in_their_turn_all_keep_their_bar():
    bars = Bars()
    for count in (4, 2):
        for chain in range(count):
            report(bars, [chain], range(2), total=2)
            report(bars, [chain], range(3))

        assert {c: done for c, (_, done) in shown(bars).items()} == dict.fromkeys(range(count), 3)


def test_an_iteration_that_is_reported_twice_begins_no_pass():
    bars = Bars()
    report(bars, range(2), [0, 0, 1, 1, 2, 2], in_turn=True)
    assert shown(bars) == {0: (0, 3), 1: (0, 3)}


def test_a_new_fit_begins_a_pass_though_its_chains_have_other_numbers():
    bars = Bars()
    report(bars, range(4, 8), range(3), tag=MonitorTag(0, all_chains=True))
    report(bars, range(2, 4), range(2), tag=MonitorTag(1, all_chains=True))
    assert shown(bars) == {2: (1, 2), 3: (1, 2)}


def test_the_terminal_stops_counting_chains_when_one_is_left(capsys):
    bars, terminal = Bars(), Terminal()
    report(bars, range(4), [0])
    terminal.draw("x", *bars.overall("x"))
    report(bars, range(4), [1])
    report(bars, [0], range(3))
    terminal.draw("x", *bars.overall("x"))

    last = capsys.readouterr().err.splitlines()[-1]
    assert "3/3" in last
    assert "chains" not in last


def take_turn(bars, chain, steps, turns=4, start=0):
    given = {"total": np.full(len(steps), 100), "turns": np.full(len(steps), turns)}
    reports = wire.block(steps, given, chain=chain)
    reports.columns[2][:] += start
    bars.update(reports)
    return bars.overall("x")[0]


def test_chains_in_turn_add_up_with_those_that_have_not_begun():
    bars = Bars()
    for _ in range(2):
        seen = [take_turn(bars, chain, [step]) for chain in range(4) for step in (0, 49, 99)]

        assert [bar.done for bar in seen] == [
            c + n for c in range(0, 400, 100) for n in (1, 50, 100)
        ]
        assert {bar.total for bar in seen} == {400}
        assert [bar.rate for bar in seen] == [None] + [1] * 11


def test_the_turns_before_a_resumed_run_s_first_count_as_done():
    assert take_turn(Bars(), 2, [40, 49])[:2] == (250, 400)


def test_the_processes_of_a_job_take_their_turns_side_by_side():
    bars = Bars()
    take_turn(bars, 0, [0, 99], turns=2)
    take_turn(bars, 1, [0, 9], turns=2)

    assert take_turn(bars, 2, [0, 69], turns=2)[:2] == (70, 200)


def test_the_terminal_s_time_left_counts_every_turn(capsys):
    bars = Bars()
    take_turn(bars, 0, [0, 99])
    (terminal := Terminal()).draw("x", *bars.overall("x"))
    terminal.close()

    assert re.search(r"100/400 \[.*<05:00, .*4 chains in turn", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("step", "time", "chain", "done"),
    [(23, 23, 0, 24), (19, 23, 0, 21), (60, 23, 0, 21), (23, 5, 0, 21), (23, 23, 1, 21)],
    ids=["its own", "behind", "far ahead", "of an earlier loop", "of another chain"],
)
def test_a_bar_catches_up_only_with_a_row_of_its_own_loop(step, time, chain, done):
    bars = Bars()
    report(bars, [0], [0, 10, 20], total=100)
    rows = wire.block([0, step], chain=chain)
    rows.columns[2][:] = time

    bars.note_rows(rows)
    bars.catch_up()

    assert shown(bars) == {0: (0, done)}


def test_the_time_left_counts_a_pause_before_each_turn_to_come():
    bars = Bars()
    take_turn(bars, 0, [0, 99])

    bar = take_turn(bars, 1, [0, 49], start=99 + 30)

    assert (bar.total - bar.done) / bar.rate == pytest.approx(250 + 2 * 30)
