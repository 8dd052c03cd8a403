import pytest

from monitor_server.dashboard.search import search
from monitor_server.runs.summaries import RunSummary

RUNS = [
    RunSummary(id=id_, name=name, status=status, started=0, updated=0, config=config)
    for id_, name, status, config in [
        ("1", "Run 10", "failed", {"optimiser": {"name": "Adam", "lr": 0.01}, "seed": 0}),
        ("2", "run 9", "finished", {"optimiser": {"name": "sgd", "lr": 3e-4}, "seed": 0}),
        ("3", "eight schools", "running", {"centred": True}),
        ("4", "bare", "finished", None),
    ]
]


@pytest.mark.parametrize(
    ("query", "order", "ids"),
    [
        ("", "name", "4321"),
        ("run adam", "name", "1"),
        ('"run 9"', "name", "2"),
        ("status=finished", "-name", "24"),
        ("lr<1e-3", "name", "2"),
        ("optimiser.lr >= 0.0003", "-config.lr", "12"),
        ("centred=true", "name", "3"),
        ("seed!=0", "name", "43"),
        ("lr>fast", "name", ""),
        ("", "config.optimiser.lr", "2134"),
        ('=" <', "name", ""),
    ],
)
def test_runs_are_found_and_ordered_by_name_status_and_config(query, order, ids):
    assert "".join(run.id for run in search(RUNS, query, order, 0, 9).runs) == ids


def test_the_columns_are_the_settings_that_differ_or_were_asked_about():
    page = search(RUNS, "", "-name", 0, 2)

    assert (page.columns, page.matches) == (["optimiser.lr", "optimiser.name"], 4)
    assert page.runs[1].settings == {"optimiser.lr": "0.0003", "optimiser.name": "sgd"}
    assert search(RUNS, "centred=true", "name", 0, 9).columns == ["centred"]
