import json
import secrets
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import monitor_client as mc
from monitor_server.cli import main

from harness import runs, wire
from harness.processes import until
from harness.runs import rows


@pytest.fixture
def word():
    return secrets.token_hex(6)


def found_on_the_page(server, query):
    return [
        run["id"] for run in server.http.get("/api/search", params={"query": query}).json()["runs"]
    ]


def figures(frame, run_id, name):
    return [frame.loc[run_id, name + end] for end in ("", ".min", ".max")]


def test_a_server_its_folder_and_the_command_list_the_same(server, word, capsys):
    config = {"opt": {"lr": np.float32(0.001)}, "seed": 2**62 + 1}
    with mc.run("first", config=config, tags=[word, " gpu ", word]) as first:
        for step, loss in enumerate([3.0, 1.0, 2.0]):
            mc.snapshot("train", {"loss": loss, "w": np.ones(2)}, step)
        first.update(config={"opt": {"name": "adam"}, "api_key": "hidden"}, note="A note.")
    with mc.run("second", tags=word) as second:
        mc.snapshot("name", np.int32(138_068_901), 0)

    frame = mc.list_runs(f"tag={word}")

    assert list(frame.index) == [second.id, first.id]
    assert list(frame.columns) == [
        *["name", "status", "started", "tags", "verdict"],
        *["config.opt.lr", "config.opt.name", "config.seed", "config.api_key"],
        *["name.last", "name.min", "name.max", "train/loss", "train/loss.min", "train/loss.max"],
    ]
    assert figures(frame, first.id, "train/loss") == [2, 1, 3]
    assert list(frame.loc[first.id, ["tags", "config.seed", "config.api_key"]]) == [
        *[[word, "gpu"], 2**62 + 1, "***"]
    ]
    assert abs(frame["started"] - pd.Timestamp.now("UTC")).max() < pd.Timedelta("10min")
    pd.testing.assert_frame_equal(mc.list_runs(f"tag={word}", source=server.store), frame)
    assert list(mc.list_runs(f"{word} lr=0.001", source=server.url).index) == [first.id]
    assert list(mc.list_runs(f"{word} loss>5").columns) == [
        "name",
        "status",
        "started",
        "tags",
        "verdict",
    ]
    for where in (["--server", server.url], ["--store", str(server.store)]):
        capsys.readouterr()
        assert main(["runs", f"{word} loss.min<2", "--json", *where]) == 0
        (printed,) = json.loads(capsys.readouterr().out)
        assert printed["results"] == {"train/loss": {"last": 2, "min": 1, "max": 3}}
        assert (printed["note"], printed["config"]["opt"]["name"]) == ("A note.", "adam")


def test_a_resumed_run_has_the_results_of_its_current_rows_and_keeps_what_was_added(server, word):
    with mc.run(config={"rate": 1}, tags=[word]) as run:
        for step, loss in enumerate([5.0, 4.0, 0.0, 99.0]):
            mc.snapshot("loss", loss, step)
        run.update(config={"size": 7})
        run.flush()
        assert figures(mc.list_runs(word), run.id, "loss") == [99, 0, 99]
    with mc.run(resume=run.id, config={"rate": 2}):
        mc.snapshot("loss", 3.0, 2)
    run.update(tags=[word, "late"], config={"score": 0.5})

    frame = mc.list_runs(word, source=server.store)

    assert figures(frame, run.id, "loss") == [3, 3, 5]
    assert list(frame.loc[run.id, ["config.rate", "config.size", "config.score", "tags"]]) == [
        *[2, 7, 0.5, [word, "late"]]
    ]


def test_results_are_worked_out_for_a_record_without_them(server, word, tmp_path):
    made = runs.store(server, rows(range(3), np.array([2.0, 1, 4])), name=word)
    copy = shutil.copytree(server.store / made, tmp_path / "store" / word)
    document = json.loads((copy / "zarr.json").read_text())
    del document["attributes"]["commit"]["results"]
    document["attributes"] |= {"tags": 3, "note": "The user's own."}
    (copy / "zarr.json").write_text(json.dumps(document))

    assert figures(mc.list_runs(source=copy.parent), word, "x") == [4, 1, 4]
    copy.rename(server.store / word)
    assert figures(mc.list_runs(f"id={word} own"), word, "x") == [4, 1, 4]
    search = {"query": f"id={word} x.min=1"}
    until(lambda: server.http.get("/api/search", params=search).json()["matches"])
    until((server.store / ".notes/runs" / word / "results").exists)


@pytest.mark.thorough
def test_a_commit_does_not_wait_for_results_that_take_long(new_server):
    prelude = """
        from monitor_server.runs import committer as r
        r._RUNNING_RESULTS_SECONDS = r._ENDED_RESULTS_SECONDS = 0
    """
    server = new_server(prelude=prelude).start()
    with runs.writer(server) as writer:
        writer.commit(1, rows(range(3), np.array([9.0, 1, 4])))
        assert server.runs()[0]["results"] == {"x": {"last": 4, "min": 1, "max": 9}}
        writer.commit(2, rows([2], np.array([2.0])), ending=wire.FINISHED)

    assert server.runs()[0]["results"] is None
    assert figures(mc.list_runs(source=server.url), writer.id, "x") == [2, 1, 9]
    assert until(lambda: server.runs()[0]["results"]) == {"x": {"last": 2, "min": 1, "max": 9}}


def test_the_commit_and_whether_the_tree_was_dirty_are_kept(server, script, tmp_path):
    def git(*arguments):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *who, *arguments], cwd=tmp_path, text=True).strip()

    (tmp_path / "model.py").write_text("")
    for arguments in (["init", "-q"], ["add", "model.py"], ["commit", "-qm", "First"]):
        git(*arguments)

    done = script("""
        for text in ("", "changed"):
            open("model.py", "w").write(text)
            with mc.run() as run:
                print(run.id)
    """).finish()

    assert [server.run(each)["git"] for each in done.stdout.split()] == [
        {"commit": git("rev-parse", "HEAD"), "dirty": dirty} for dirty in (False, True)
    ]


def test_bad_arguments_say_what_to_write(server, tmp_path):
    with mc.run() as run:
        for arguments, said in [
            ({"tags": [1]}, "not a string"),
            ({"tags": [" "]}, "blank"),
            ({"note": 3}, "must be a string"),
            ({"config": 3}, "named settings"),
            ({"config": {"data": "x" * 2**20}}, "the limit"),
        ]:
            with pytest.raises((TypeError, ValueError), match=said):
                run.update(**arguments)
    for source, said in [(tmp_path / "no", "no folder"), (server.store / run.id, "is one run")]:
        with pytest.raises((FileNotFoundError, ValueError), match=said):
            mc.list_runs(source=source)
    with pytest.raises(ValueError, match="No run has"):
        mc.list_runs("unheard_of<1")
    assert mc.list_runs("loss<1", source=tmp_path).empty


def test_a_sampler_is_listed_by_its_means_its_divergences_and_its_worst_figures(server, word):
    noise = np.random.default_rng(0).normal(size=(4, 300))
    mu = np.where(np.arange(300) < 100, 50, 3 + noise)
    diverging = np.isin(np.arange(1200).reshape(4, 300), [5, 150, 151, 1199])
    statistics = {"diverging": diverging, "n_steps": np.full((4, 300), 7)}
    statistics["thinning"] = np.full((4, 300), 2)
    with mc.run(tags=word) as fit:
        for step in range(300):
            for name, tree in (("posterior", {"mu": mu}), ("sample_stats", statistics)):
                mc.snapshot(
                    name, {k: x[:, step] for k, x in tree.items()}, step, chain=np.arange(4)
                )
        fit.flush()
        mc.describe("posterior", warmup=100)
    with mc.run(tags=word) as training:
        mc.snapshot("loss", 1.0, 0)

    frame = mc.list_runs(f"tag={word}")

    row, told = frame.loc[fit.id], server.http.get(f"/api/runs/{fit.id}/health").json()
    (worst,) = told["diagnostics"]
    ess = min(worst["ess_bulk"]["value"], worst["ess_tail"]["value"])
    assert (row["verdict"], row["divergences"]) == ("problems", 3)
    assert row["posterior/mu"] == pytest.approx(mu[:, 100:].mean())
    assert row["sample_stats/diverging"] == pytest.approx(3 / 800)
    assert (row["r_hat"], row["ess"]) == (worst["r_hat"]["value"], ess)
    assert row["ess_per_gradient"] == pytest.approx(ess / (2 * 7 * 800))
    assert np.isnan(frame.loc[training.id, "r_hat"])
    pd.testing.assert_frame_equal(mc.list_runs(f"tag={word}", source=server.store), frame)
    assert mc.list_runs(f"id={fit.id}", by_chain=True)["divergences"].tolist() == [2, 0, 0, 1]
    for query in ("divergences>0", "verdict=problems", "r_hat<2 ess>1"):
        assert list(mc.list_runs(f"tag={word} {query}").index) == [fit.id]
        until(lambda query=query: found_on_the_page(server, f"tag={word} {query}") == [fit.id])
    with pytest.raises(ValueError, match="not a verdict"):
        mc.list_runs("verdict=red")


def test_a_folder_whose_saved_health_is_out_of_date_is_examined(server, tmp_path):
    run_id = runs.store(server, rows([0, 1], np.array([1.0, np.nan]), "loss"))
    mc.findings(f"{server.url}/runs/{run_id}")
    note = server.store / ".notes/runs" / run_id / "health"
    until(note.exists)
    shutil.copytree(server.store / run_id, tmp_path / "runs" / run_id)
    saved, copy = json.loads(note.read_text()), tmp_path / "runs" / note.relative_to(server.store)
    saved["diagnosis"]["report"]["findings"] = []
    copy.parent.mkdir(parents=True)

    for digest, verdict in [(saved["digest"], "not_judged"), ("other", "problems")]:
        copy.write_text(json.dumps(saved | {"digest": digest}))
        assert mc.list_runs(source=tmp_path / "runs")["verdict"].tolist() == [verdict]
