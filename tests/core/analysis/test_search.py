import time
from datetime import UTC, datetime

import numpy as np
import pytest

from monitor_core.analysis.search import Finder, Listed, QueryError, ordered
from monitor_core.protocol.records import Checkout, Description

MARCH = datetime(2026, 3, 1, 14, 30, 10, tzinfo=UTC).timestamp()
NOW = time.time()
RATE, ACCURACY = float(np.float32(0.001)), float(np.float32(0.9))
FINDER = Finder(
    [
        Listed(
            *("1", "Run 10", "failed", MARCH, MARCH + 30),
            config={"optimiser": {"name": "Adam", "rate": 0.01}, "seed": 2**62 + 1, "clip": None},
            results={"loss": ("NaN", 0.5, 2.0), "val/acc": (0.1, 0.1, 0.3)},
            git=Checkout(commit="abc123", dirty=True),
        ),
        Listed(
            *("2", "run 9", "finished", MARCH + 86_400, MARCH + 90_000),
            config={
                "optimiser": {"name": "sgd", "rate": RATE},
                "dropout": {"rate": 0.2},
                "seed": 2**62 + 2,
                "clip": 1.0,
                "layers": [64, 64],
            },
            results={"loss": (1e-4, 1e-5, 2.0), "val/acc": (0.8, 0.1, ACCURACY)},
            tags=("best", "on gpu"),
        ),
        Listed(
            *("3", "eight schools", "running", NOW - 60, NOW),
            config={"centred": True, "batch size": 8, "loss": "mse", "name": "other"},
            results={"loss": (0.0, 0.0, 1.0)},
            note="Try a longer warm-up.",
        ),
        Listed("4", "bare", "finished", 0, 0, results={}),
    ]
)


@pytest.mark.parametrize(
    ("query", "ids"),
    {
        "": "1234",
        "run adam": "1",
        '"run 9"': "2",
        "longer": "3",
        "status==finished": "24",
        "rate=0.001": "2",
        "rate<=1e-3": "2",
        "optimiser.rate > 0.001": "1",
        f"rate={RATE}": "2",
        "rate=0.2": "2",
        "rate!=0.2": "134",
        f"seed={2**62 + 1}": "1",
        "clip=None": "1",
        "clip=1": "2",
        "centred=True": "3",
        "layers=[64,64]": "2",
        "layers = (64, 64.0) run": "2",
        "layers=[64]": "",
        '"batch size">=8': "3",
        "config.'batch size'=8": "3",
        "name=bare": "4",
        "config.name=other": "3",
        "loss<1e-3": "2",
        "loss=mse": "3",
        "loss.last<1e-3": "23",
        "loss=nan": "1",
        "loss.min<=0.5": "123",
        "val/acc.max>=0.9": "2",
        "acc.max>0.9": "",
        "tag=best": "2",
        "tags='on gpu'": "2",
        "tag!=best": "134",
        "commit=abc dirty=true": "1",
        "started=2026-03-01": "1",
        "started>2026-03-01 started<=2026-03-02": "2",
        "started=2026-03-01 14:30": "1",
        "started<2026-03-01T14:30": "4",
        "started>=yesterday": "3",
        "age<2h": "3",
        "duration>1min": "2",
        "duration=1h": "2",
        "duration<=0.5m rows=0": "14",
        "adam or status=running and centred=true": "13",
        "clip=1, rate=0.2 && run || bare": "24",
    }.items(),
)
def test_runs_are_found(query, ids):
    assert "".join(run.id for run in FINDER.find(query, UTC)) == ids


@pytest.mark.parametrize(
    ("query", "said"),
    {
        "rtae=1": "No run has a setting or a result named rtae. Did you mean rate",
        "nothing!=1": "No run has",
        "loss.mean<1": "Did you mean loss",
        "rate<": "has no value",
        "<3": "has no name",
        "rate=>3": "=> is not a comparison",
        "0<rate<1": "more than one sign",
        '"run 9': "not closed",
        "layers=[64,": "not closed",
        "rate>fast": "rate is a number",
        "val/acc=high": "val/acc is a number",
        "status=done": "Choose from running",
        "started>soon": "not a date",
        "duration<long": "not a duration",
        "adam or": "each side",
        "(clip=1 or clip=None) run": "Brackets do not group",
    }.items(),
)
def test_a_search_that_makes_no_sense_gets_a_message(query, said):
    with pytest.raises(QueryError, match=said):
        FINDER.find(query)


@pytest.mark.parametrize(
    ("query", "found"),
    {
        "lr=0.01": [0.009999999999999995, 0.01],
        "lr<0.01": [0.009999999999999995],
        "lr=0.03728": [0.03727593720314938],
        "lr>=0.037276": [0.03727593720314938],
        "lr=0.04": [],
    }.items(),
)
def test_a_long_setting_is_found_by_what_a_table_shows_of_it(query, found):
    rates = 0.009999999999999995, 0.01, 0.010001, 0.03727593720314938
    runs = (Listed(str(lr), "", "finished", 0, 0, config={"lr": lr}) for lr in rates)

    assert [run.config["lr"] for run in Finder(runs).find(query)] == found


def test_the_terms_that_no_run_meets_are_named():
    assert list(map(str, FINDER.unmet("not adam rate=fast"))) == ['the text "not"', "rate=fast"]


@pytest.mark.parametrize(
    ("key", "rising", "falling"),
    [("name", "4321", "1234"), ("config.seed", "1234", "2134"), ("loss.last", "3214", "2314")],
)
def test_runs_with_nan_or_nothing_come_last_in_either_order(key, rising, falling):
    for descending, ids in enumerate([rising, falling]):
        assert "".join(run.id for run in ordered(FINDER.runs, [key], descending)) == ids


def test_a_sweep_that_was_just_resumed_with_fewer_lanes_is_found():
    results = {"loss": (1, 1, 1), "best_chain": (5, 5, 5)}
    described = {"*": Description(chains={"lr": (0.1, 0.2)})}
    run = Listed("1", "sweep", "running", 0, 0, results=results, described=described)

    assert Finder([run]).find("sweep") == (run,)
    assert (run.lane_name, list(run.scalars)) == (None, ["loss"])
