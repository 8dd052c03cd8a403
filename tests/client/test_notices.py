"""A program whose stderr is closed or unread runs to its end, and stores every row."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from harness.processes import environment
from harness.stored import Stored

PROGRAM = """
import sys, numpy as np, monitor_client as mc
with mc.run() as run:
    for step in range(300):
        mc.progress(0, total=1, name=f"{step:0200}")  # a finished bar prints a line
        mc.snapshot("x", step, step)
    mc.snapshot("y", 1, 0), mc.snapshot("y", np.ones(2), 1)  # a warning
print(run.id)
if sys.argv[1:]:
    print("the program's own last words", file=sys.stderr)
"""


@pytest.fixture
def stored_rows(server, spool):
    def run(*command, own_words=(), **options):
        result = subprocess.run(
            [*command, sys.executable, "-c", PROGRAM, *own_words],
            env=environment(url=server.url, spool=spool),
            stdout=subprocess.PIPE,
            text=True,
            timeout=100,
            check=True,
            **options,
        )
        return Stored(server.store / result.stdout.strip())["x"].value.tolist()

    return run


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    yield writer
    os.close(reader)
    os.close(writer)


def test_a_closed_stderr_costs_no_row(stored_rows):
    assert stored_rows("sh", "-c", '"$@" 2>&-', "sh") == list(range(300))


def test_bars_leave_room_in_a_pipe_that_nobody_reads(stored_rows, pipe):
    assert stored_rows(own_words=["yes"], stderr=pipe) == list(range(300))


def test_a_pipe_that_is_already_full_hangs_nothing(stored_rows, pipe):
    os.set_blocking(pipe, False)
    with suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    os.set_blocking(pipe, True)

    assert stored_rows(stderr=pipe) == list(range(300))
