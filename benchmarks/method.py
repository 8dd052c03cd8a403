"""What all parts share: interleaved repeats, counted rows, and the lines of the table."""

import os
import statistics
import time
from contextlib import contextmanager, redirect_stderr

import jax
import zarr

import monitor_client as mc


def line(work, measured, target="", met=None):
    verdict = "" if met is None else "yes" if met else "**no**"
    return f"| {work} | {measured} | {target} | {verdict} |"


class Results(dict):
    """For each contender, its result in each round."""

    def median(self, name):
        return statistics.median(self[name])

    def ratio(self, name, baseline="bare"):
        """Taken within each round, since a shared machine's speed drifts."""
        return statistics.median(self._ratios(name, baseline))

    def spread(self, name):
        """The ratio, with the middle half of the rounds."""
        low, middle, high = statistics.quantiles(self._ratios(name, "bare"))
        return f"{middle:.2f}× bare ({low:.2f} to {high:.2f})"

    def _ratios(self, name, baseline):
        return [a / b for a, b in zip(self[name], self[baseline], strict=True)]


def interleaved(contenders, repeats):
    """The contenders take turns, so that noise falls on all alike."""
    results = {name: [] for name in contenders}
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                results[name].append(contender())
    return Results({name: found[1:] for name, found in results.items()})  # the first compiles


def seconds(function, *arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    jax.effects_barrier()
    return time.perf_counter() - start


@contextmanager
def counted_run(server, rows):
    """A run in which Zarr must hold exactly ``rows`` rows afterwards."""
    with mc.run("benchmark") as run:
        run.flush()
        yield run
    group = zarr.open_group(server.store / run.id, mode="r")
    stored = sum(len(series["step"][:]) for _, series in group.groups())
    assert stored == rows, f"{stored} rows were stored, not {rows}"


def monitored(server, rows, function, *arguments):
    """The loop's own time, while the server stores its rows."""
    with counted_run(server, rows):
        return seconds(function, *arguments)
