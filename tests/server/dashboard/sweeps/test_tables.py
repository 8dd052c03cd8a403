from monitor_core.analysis.search import Finder
from monitor_server.dashboard.sweeps.comparison import ComparisonRequest, contrast
from monitor_server.dashboard.sweeps.listing import ListRequest, page_of
from monitor_server.runs.summaries import RunSummary


def runs(*configs, losses=()):
    made = [
        RunSummary(id=str(n), name="train", status="finished", started=n, updated=n, config=config)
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
