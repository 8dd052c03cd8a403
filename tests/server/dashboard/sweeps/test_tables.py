import pytest

from monitor_core.analysis.search import Finder
from monitor_server.dashboard.sweeps.comparison import ComparisonRequest, contrast
from monitor_server.dashboard.sweeps.listing import ListRequest, page_of
from monitor_server.runs.summaries import RunSummary


def runs(*configs, losses=(), names=None):
    names = names or ["train"] * len(configs)
    made = [
        RunSummary(id=str(n), name=names[n], status="finished", started=n, updated=n, config=config)
        for n, config in enumerate(configs)
    ]
    results = [{"loss": (loss,) * 3} for loss in losses] + [{}] * len(made)
    return Finder(map(RunSummary.listed, made, results)), {run.id: run for run in made}


def compared(finder, **asked):
    return contrast(finder, finder, ComparisonRequest(**asked))


def titles(page):
    return [column.title for column in page.columns]


def test_each_setting_that_differs_is_shown_or_counted_and_one_that_is_asked_about_is_shown():
    made = runs(*({"same": 1, **dict.fromkeys("abcdefgh", n)} for n in range(2)), losses=[1, 2])

    page = page_of(*made, ListRequest())

    assert (titles(page), len(page.differing)) == ([*"abcdef", "loss"], 8)
    asked = ListRequest(query="same=1", column=["config.h", "junk"], order="-loss.max")
    assert titles(page_of(*made, asked)) == ["h", "same", "loss.max"]
    assert [run.id for run in page_of(*made, asked).runs] == ["1", "0"]


def test_groups_leave_out_the_seeds_and_a_nan_is_not_passed_over():
    configs = [{"lr": lr, "data": {"seed": n}, "rng_key": [0, n]} for lr in (1, 2) for n in (0, 1)]
    made = runs(*configs, {"lr": 2}, losses=[1.0, "NaN", 3.0, 5.0])

    page = page_of(*made, ListRequest(group=["*"], order="loss.last"))

    assert [(g.label, len(g.ids), *dict(g.spreads["loss.last"]).values()) for g in page.groups] == [
        ("lr=2", 3, "4.0", "3.0", "5.0", 0, 2),
        ("lr=1", 2, "NaN", "1.0", "1.0", 1, 2),
    ]


def test_a_folder_of_each_seed_s_own_parts_no_group_and_is_in_no_legend():
    configs = [{"lr": lr, "seed": n, "out_dir": f"{lr}/{n}"} for lr in (1, 2) for n in (0, 1)]
    made, grouped = runs(*configs), ListRequest(group=["*"])

    assert [group.label for group in page_of(*made, grouped).groups] == ["lr=1", "lr=2"]
    assert titles(page_of(*made, ListRequest())) == ["lr", "seed"]
    assert compared(made[0]).groups[0].label == "lr=2 seed=1"
    named = runs(*({"exp_name": name, "seed": n} for name in "ab" for n in (0, 1)))
    assert page_of(*named, grouped).group_count == 2
    assert page_of(*runs({"run_name": "a"}, {"run_name": "b"}), grouped).group_count == 2


def test_a_long_fraction_is_rounded_to_as_few_digits_as_tell_it_apart():
    def shown(*rates):
        page = page_of(*runs(*({"lr": lr} for lr in rates)), ListRequest(order="lr"))
        return [tuple(dict(run.cells["config.lr"]).values()) for run in page.runs]

    assert shown(0.123456, 1 / 3) == [("0.123456", None), ("0.3333", repr(1 / 3))]
    assert [text for text, _ in shown(0.3333, 1 / 3)] == ["0.3333", "0.33333"]


def test_values_that_differ_never_read_the_same():
    paths = [f"/{'a' * 300}/{middle}/{'z' * 300}" for middle in ("one", "two")]
    paths += [f"{'b' * 90}{n}{'c' * 90}" for n in range(2)]

    for chosen in (paths[:2], paths):
        found = compared(runs(*({"path": each} for each in chosen))[0])
        texts = [group.cells["config.path"].text for group in found.groups]

        assert len(set(texts)) == len({group.label for group in found.groups}) == len(chosen)
        assert max(map(len, texts)) < 50
        assert "/one/" in texts[-1] or chosen is paths


def grouped(made, query="", **asked):
    page = page_of(*made, ListRequest(**{"query": query, "group": ["*"], **asked}))
    return {group.label: len(group.ids) for group in page.groups}


@pytest.mark.parametrize("query", ["loss<0.1", "kind=a loss.min<0.1", "loss<0.1 status=finished"])
def test_a_search_for_results_picks_groups_and_leaves_them_all_their_seeds(query):
    configs = [{"kind": "a", "lr": lr, "seed": n} for lr in (0.01, 0.1, 1) for n in range(3)]
    made = runs(*configs, losses=[0.05, 0.06, 0.07, 0.02, "NaN", 5, 9, 9, 9])
    asked = {"query": query, "group": ["*"], "order": "loss.last"}

    page, contrast = page_of(*made, ListRequest(**asked)), compared(made[0], **asked)

    assert [(g.label, len(g.found), len(g.ids)) for g in page.groups] == [
        *[("lr=0.01", 3, 3), ("lr=0.1", 1, 3)]
    ]
    assert page.groups[1].spreads["loss.last"].mean == "NaN"
    assert contrast.ranking == [group.key for group in page.groups]
    assert [len(group.ids) for group in contrast.groups] == [3, 3]


def test_a_search_for_settings_still_narrows_a_group():
    configs = [{"lr": 1, "data": data, "seed": n} for data in "ab" for n in range(3)]
    made = runs(*configs, losses=[1, 2, 3] * 2)

    assert grouped(made, "data=a seed<2 loss<2", group=["config.lr"]) == {"lr=1": 2}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("{kind}", {"adam": 3, "sgd": 3}),
        ("{kind}-s{seed}", {"adam-s*": 3, "sgd-s*": 3}),
        ("{kind} {serial}", {"adam *": 3, "sgd *": 3}),
        ("resnet{depth}", {"resnet1": 3, "resnet2": 3}),
        ("net{depth}-{seed:02}", {"net1-*": 3, "net2-*": 3}),
        ("seed {seed}", {"all runs": 6}),
    ],
)
def test_names_part_groups_but_for_the_seeds_in_them(name, expected):
    fields = [
        {"kind": kind, "depth": depth, "seed": seed, "serial": 10 * depth + seed}
        for depth, kind in enumerate(["adam", "sgd"], 1)
        for seed in range(3)
    ]
    made = runs(*({"seed": x["seed"]} for x in fields), names=[name.format(**x) for x in fields])

    assert grouped(made) == expected


@pytest.mark.parametrize(
    ("configs", "sizes"),
    [
        ([{"lr": 1, "seed": 0}, {"lr": 1.0, "seed": 1}], [2]),
        ([{"betas": [1, 0.5], "seed": 0}, {"betas": [1.0, 0.5], "seed": 1}], [2]),
        ([{"version": "v1"}, {"version": "v1.0"}], [1, 1]),
        (
            [{"lr": lr, "seed": n, "log_dir": f"/o/seed{n}"} for lr in (1, 2) for n in (0, 1)],
            [2, 2],
        ),
        ([{"lr": lr, "seed": n, "to": f"{lr}_{n}.pt"} for lr in (1, 2) for n in (1, 2)], [2, 2]),
        ([{"seed": n, "data": f"{x}/{n}"} for x in ("mnist", "svhn") for n in (0, 1)], [2, 2]),
        ([{"n_seeds": 2}, {"n_seeds": 16}], [1, 1]),
        ([{"lr": 0.1, "seed": 0}, {"lr": 0.2, "seed": 1}], [1, 1]),
        ([{"net": "resnet18", "seed": 0}, {"net": "resnet50", "seed": 1}], [1, 1]),
    ],
)
def test_all_but_the_seed_joins_what_differs_only_with_the_seed(configs, sizes):
    assert list(grouped(runs(*configs)).values()) == sizes


def test_a_name_in_the_wrong_case_is_suggested():
    assert "Did you mean lr?" in page_of(*runs({"lr": 1}), ListRequest(query="LR=0.1")).problem
