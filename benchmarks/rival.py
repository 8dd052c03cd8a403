"""TensorBoard, with its defaults, on the same values."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from harness.processes import free_port, until

AREA = "line-chart-interactive-view"
GRID = "document.querySelector('line-chart-grid-view')?.innerHTML"


def write(folder, values):
    folder.mkdir()
    writer = RecordWriter(str(folder / "events.out.tfevents.0.benchmark"))
    for step, value in enumerate(values.tolist()):
        event = Event(step=step, wall_time=1e9 + step)
        event.summary.value.add(tag="x", simple_value=value)
        writer.write(event.SerializeToString())
    writer.close()


def shows(rows, runs=1):
    """Its card's table gives the last step of each run."""
    return (
        f"document.querySelector('scalar-card')?.textContent.split('{rows - 1:,}').length > {runs}"
    )


@contextmanager
def serving(folder, rows, runs=(".",)):
    """Its address and the seconds that it took to start, once it has loaded every row."""
    port, started = free_port(), time.perf_counter()
    flags = ["--logdir", folder, "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "tensorboard.main", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{port}"

    def loaded(run):
        with suppress(httpx.TransportError):
            answer = httpx.get(
                f"{url}/data/plugin/scalars/scalars?run={run}&tag=x", trust_env=False
            )
            return answer.is_success and answer.json()[-1][1] == rows - 1

    try:
        for run in runs:
            until(lambda run=run: loaded(run))
        yield url, time.perf_counter() - started
    finally:
        process.terminate()
        process.wait()
