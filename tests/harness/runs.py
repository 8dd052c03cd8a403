"""Runs for the dashboard to show, sent by hand: far quicker than a loop would make them."""

import time
from dataclasses import replace

import numpy as np

from monitor_core.protocol.messages import Origin
from monitor_core.protocol.records import Leaf, Series

from harness import wire
from harness.processes import until

STARTED = 1_700_000_000.0


def rows(steps, values, name="x", chain=0, fit=0, seconds=None):
    """``seconds`` after the run's start; by default a tenth of a second for each step."""
    made = wire.block(steps, values, name, chain)
    step, chain, _, *leaves = made.columns
    times = STARTED + (step / 10 if seconds is None else np.asarray(seconds, float))
    return replace(made, columns=(step, chain, times, *leaves), fit=fit)


def media(steps, values, kind, name="x", fit=0, **meaning):
    """``values`` is an array, or a list of strings."""
    made = rows(steps, None, name, fit=fit)
    is_string = isinstance(values, list)
    values = np.array(values, object) if is_string else values
    dtype = "string" if is_string else values.dtype.name
    leaf = Leaf(path="", dtype=dtype, shape=values.shape[1:], kind=kind, **meaning)
    return replace(made, series=Series(name=name, leaves=(leaf,)), columns=(*made.index, values))


def draws(tree, name="posterior", fit=0):
    """``tree`` has arrays with the axes chain and draw. The chains take turns, as under vmap."""
    chains, length = next(iter(tree.values())).shape[:2]
    flat = {path: a.swapaxes(0, 1).reshape(-1, *a.shape[2:]) for path, a in tree.items()}
    chain = np.tile(np.arange(chains), length)
    return rows(np.repeat(np.arange(length), chains), flat, name, chain, fit)


def writer(server, name="by hand", config=None, process=None, **fields):
    origin = Origin(started=STARTED, config=config, process=process, host="node")
    return wire.Wire(server, wire.hello(name=name, **fields).model_copy(update={"origin": origin}))


def store(server, *blocks, **fields):
    with writer(server, **fields) as sender:
        for number, block in enumerate(blocks, 1):
            sender.commit(number, block)
        sender.commit(len(blocks) + 1, ending=wire.FINISHED, time=time.time())
    return sender.id


def health(server, run_id, **query):
    """The report, once it is complete."""

    def report():
        found = server.http.get(f"/api/runs/{run_id}/health", params=query).json()
        return found["complete"] and found

    return until(report)


def findings(server, run_id, **query):
    return {finding["kind"]: finding for finding in health(server, run_id, **query)["findings"]}
