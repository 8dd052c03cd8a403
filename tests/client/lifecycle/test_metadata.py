import collections
import itertools
import tracemalloc

import ml_collections
import pandas as pd
import pytest
from omegaconf import OmegaConf

import monitor_client as mc
from monitor_client.lifecycle import metadata
from monitor_client.lifecycle.metadata import to_json
from monitor_core.protocol.limits import MIB


def test_omegaconf_is_resolved_at_every_depth_as_far_as_it_can_be():
    config = OmegaConf.create(
        {
            "width": 64,
            "dims": ["${width}", [{"inner": "${width}"}], "???", "${absent}"],
            "again": "${dims.1}",
            "missing": "???",
            "api_keys": ["zq"],
        }
    )

    assert to_json({"hydra": config})["hydra"] == {
        "width": 64,
        "dims": [64, [{"inner": 64}], "???", "${absent}"],
        "again": [{"inner": 64}],
        "missing": "???",
        "api_keys": ["***"],
    }


def test_ml_collections_references_are_resolved():
    width = ml_collections.FieldReference(64)
    inner = ml_collections.ConfigDict({"width": width * 2})
    config = ml_collections.ConfigDict({"dims": [width, inner], "inner": inner})

    assert to_json(config) == {"dims": [64, {"width": 128}], "inner": {"width": 128}}


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"config": {"a": [1] * 5_000_000}},
        lambda: {"config": {"a": [["x" * 1_000] * 1_000] * 1_000}},
        lambda: {"config": {"a": "x" * (20 * MIB)}},
        lambda: {"config": {"a": bytes(20 * MIB)}},
        lambda: {"config": {"a": collections.deque([1] * 5_000_000)}},
        lambda: {"config": dict.fromkeys(range(500_000))},
        lambda: {"config": {"a": pd.DataFrame({"a": range(5_000_000)})}},
        lambda: {"note": "x" * (20 * MIB)},
        lambda: {"tags": ["x" * (20 * MIB)]},
        lambda: {"tags": map(str, itertools.count())},
        lambda: {"tags": itertools.repeat("a")},
    ],
)
def test_far_past_a_limit_nothing_is_copied(make):
    given = {"config": None, "tags": None, "note": None} | make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"the limit of|Use at most|Use between"):
            metadata.checked_update("update", **given)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_a_config_just_under_the_limit_is_kept(server):
    config = {"a": ["x" * 96] * (MIB // 100 - 1)}
    with mc.run(config=config) as run:
        pass

    assert server.run(run.id)["config"] == config
