"""A signal handler may run at any line of ours. These tests run one at each line in turn."""

import functools
import itertools
import re
import signal
import sys
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import monitor_client as mc
from monitor_core import interrupts

from harness.stored import Stored


class Preempted(OSError, ValueError, RuntimeError):  # noqa: N818
    """Of every kind that the client catches for reasons of its own."""


def preempt(*_):
    raise Preempted


@pytest.fixture(autouse=True)
def restore_handler():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


@contextmanager
def signal_at(moment, handler, within="monitor_"):
    """Sends a signal as the nth call in a file that matches the pattern ``within`` returns."""
    moments, sent, before = itertools.count(), [], sys.getprofile()

    def watch(frame, event, _):
        ours = event in ("call", "c_return") and re.search(within, frame.f_code.co_filename)
        if ours and next(moments) == moment:
            sent.append(True)
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, handler)
    sys.setprofile(watch)
    try:
        yield sent
    finally:
        sys.setprofile(before)


def row(step):
    return np.full(3, step)


def test_an_exception_at_any_moment_of_a_snapshot_arrives_and_costs_no_other_row(server, caplog):
    with mc.run() as run:
        mc.snapshot("x", row(-1), -1)
        for moment in itertools.count():
            raised = False
            try:
                with signal_at(moment, preempt) as sent:
                    mc.snapshot("x", row(2 * moment), 2 * moment)
            except Preempted:
                raised = True
            assert raised == bool(sent)
            mc.snapshot("x", row(2 * moment + 1), 2 * moment + 1)
            if not sent:
                break

    stored = Stored(server.store / run.id)
    steps = stored["x"].step
    assert moment > 15
    assert steps[steps % 2 == 1].tolist() == list(range(-1, 2 * moment + 2, 2))
    assert (np.diff(steps) > 0).all()
    assert (stored["x"].value == steps[:, None]).all()
    assert (stored.attrs["dropped"], caplog.text) == (0, "")


def test_a_handler_may_record_and_flush_at_any_moment_of_a_snapshot(server, caplog):
    calls = itertools.count()

    def handler(*_):
        mc.snapshot("x", next(calls))
        run.flush()
        assert server.run(run.id)["rows"] >= 2 * moment + 2

    with mc.run() as run:
        mc.snapshot("x", next(calls))
        for moment in itertools.count():
            with signal_at(moment, handler, within="monitor_client/(recording|waiting)") as sent:
                mc.snapshot("x", next(calls))
            if not sent:
                break

    rows, made = Stored(server.store / run.id)["x"], list(range(next(calls)))
    assert (sorted(rows.step), sorted(rows.value), caplog.text) == (made, made, "")


@pytest.mark.parametrize("call", ["snapshot", pytest.param("close", marks=pytest.mark.thorough)])
def test_a_handler_may_close_the_run_at_any_moment_of_queueing(server, caplog, call):
    def handler(*_):
        inner.close()
        assert server.run(inner.id)["status"] == "finished"

    kept, within = [], "recording/" + ("backlog" if call == "snapshot" else "queue")
    with mc.run() as outer:  # it takes the row that comes too late
        for moment in itertools.count():
            with mc.run() as inner, signal_at(moment, handler, within=within) as sent:
                mc.snapshot("x", moment, moment) if call == "snapshot" else inner.close()
            kept.append(inner.id)
            if not sent:
                break

    runs = [Stored(server.store / id_) for id_ in (outer.id, *kept)]
    steps = sorted(step for run in runs if run.names for step in run["x"].step)
    assert (steps, caplog.text) == (list(range(moment + 1)) * (call == "snapshot"), "")


def test_a_close_that_an_exception_cuts_short_can_be_repeated(server):
    run = mc.run()
    mc.snapshot("x", 1, 0)
    with pytest.raises(Preempted), signal_at(0, preempt, within="recording/sync"):
        run.close()
    run.close()

    stored = Stored(server.store / run.id)
    assert (stored.attrs["status"], stored["x"].value.tolist()) == ("finished", [1])


@pytest.mark.parametrize("within", ["callback.py", "lifecycle/active"])  # in JAX's part, and ours
@pytest.mark.parametrize(
    ("handler", "kind"),
    [(lambda *_: sys.exit(3), SystemExit), (preempt, jax.errors.JaxRuntimeError)],
)
def test_an_exception_in_a_compiled_loop_stops_the_run(server, within, handler, kind):
    loop = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, x: mc.snapshot("x", x, i) + 1, 0))

    def interrupted():
        loop(2).block_until_ready()
        with signal_at(20, handler, within):
            loop(1000).block_until_ready()

    with pytest.raises(kind) as caught, mc.run() as run:
        interrupted()

    stored = Stored(server.store / run.id)
    assert (stored.attrs["status"], getattr(caught.value, "code", 3)) == ("stopped", 3)
    assert stored["x"].step.tolist() == [0, 1, *range(len(stored["x"].step) - 2)]


def deleting(number, frame):
    del number, frame
    raise Preempted


def leaving(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


class Handler:
    def __call__(self, *arguments):
        del arguments
        raise Preempted


@pytest.mark.parametrize("handler", [deleting, leaving, Handler(), functools.partial(preempt, 0)])
def test_a_handler_of_any_form_is_known(handler):
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(Preempted) as caught:
        signal.raise_signal(signal.SIGUSR1)

    assert interrupts.raised(caught.value)


def test_a_handler_that_the_program_calls_itself_is_an_ordinary_function():
    signal.signal(signal.SIGUSR1, preempt)
    with pytest.raises(Preempted) as caught:
        preempt(signal.SIGUSR1, None)

    assert not interrupts.raised(caught.value)
