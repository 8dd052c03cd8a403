import re
import unicodedata

import numpy as np
import xarray
from hypothesis import given
from hypothesis import strategies as st

import monitor_client as mc
from monitor_core.store.folders import Folders

AWKWARD = ["a/b", "a.b", "..", "../../up", "/abs", ".", " ", "a b", "Loss", "loss", "LOSS", "con"]
AWKWARD += [
    "<img src=x>",
    "zarr.json",
    "__x",
    "é",
    "e\u0301",
    "损失",
    "हानि",
    "🙂",
    "a\0\n\\",
    "x" * 256,
]
AWKWARD += ["step", "Chain", "row", "value", "value_dim_0", "c", "x" * 255]


@given(st.lists(st.text() | st.sampled_from(AWKWARD)))
def test_any_names_get_safe_and_distinct_folders(texts):
    folders = Folders()
    names = [folders.claim(text) for text in texts]

    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(names)
    for name in names:
        assert not re.search(r'[<>:"/\\|?*\s\x00-\x1f]|^\.|\.$|^__|^zarr\.json$|^con$', name)
        assert 0 < len(name.encode()) < 100


def test_ordinary_names_stay_readable():
    folders = Folders(["step"])
    texts = ["", "dense/kernel", "Loss", "loss", "step", "损失", "val loss"]

    assert list(map(folders.claim, texts)) == [
        *["value", "dense.kernel", "Loss", "loss_2", "step_2", "损失", "val_loss"]
    ]


def test_awkward_names_stay_text_stay_apart_and_stay_inside(record, server):
    def calls():
        for n, name in enumerate(AWKWARD):
            mc.snapshot(name, n, 0)
        mc.snapshot("tree", {name: np.full(2, n) for n, name in enumerate(AWKWARD)}, 9)

    stored = record(calls)

    expected = {name: n for n, name in enumerate(AWKWARD)}
    assert {name: stored[name].value.item() for name in AWKWARD} == expected
    assert {path: leaf[0, 0] for path, leaf in stored["tree"].leaves.items()} == expected
    assert stored["tree"].step.tolist() == [9]
    assert all(stored.folder in path.parents for path in server.store.parent.rglob("up"))
    tree = xarray.open_datatree(stored.folder, engine="zarr", consolidated=False)
    assert len(tree.children) - 1 == len(tree["tree"].data_vars) == len(AWKWARD)
    assert set(tree["tree"].coords) == {"step", "chain", "attempt", "wall_time"}
