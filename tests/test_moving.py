"""The code of "Coming from W&B or TensorBoard" records what the page says that it does."""

import re
import runpy

import pytest

import monitor_client as mc

from harness.processes import ROOT

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "moving.md").read_text(), re.DOTALL)
SHAPES = [
    {"train/loss": (1, 100), "epoch": (1, 100), "val/loss": (1, 4), "sample": (1, 4)},
    {"train_loss": (1, 5), "weights": (1, 5, 256), "inputs": (1, 5, 8, 1, 28, 28)},
    {"loss": (4, 200), "field": (4, 4, 16, 16)},
    {"scores": (1, 1), "photo": (1, 1)},
]


def shapes_of_the_run_of(call, server):
    before = {run["id"] for run in server.runs()}
    call()
    (new,) = {run["id"] for run in server.runs()} - before
    nodes = mc.open_run(server.store / new).children.values()
    return {node.attrs["name"]: node["value"].shape for node in nodes}


@pytest.mark.parametrize(("code", "shapes"), list(zip(BLOCKS, SHAPES, strict=True)), ids=range(4))
def test_each_block_runs(server, code, shapes):
    assert shapes_of_the_run_of(lambda: exec(code, {}), server) == shapes


def test_the_example_logs_one_of_each_kind(server, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.setenv("MPLBACKEND", "agg")

    run = lambda: runpy.run_path(str(ROOT / "examples" / "from_wandb.py"))

    assert shapes_of_the_run_of(run, server) == {
        **dict.fromkeys(["train/loss", "epoch"], (1, 180)),
        **dict.fromkeys(["val/loss", "remark", "errors", "codes"], (1, 6)),
        "reconstructions": (1, 6, 18, 8, 8),
        "morph": (1, 6, 20, 8, 8),
    }
