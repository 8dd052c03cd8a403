"""``check``, ``show`` and ``findings``: the page's verdict, without a browser."""

import dataclasses
import io
import os
import re
import shutil
import subprocess
import sys
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import monitor_client as mc
from monitor_core.protocol.records import Bar, Description, Ending
from monitor_server.cli import main, show

from harness import runs, wire
from harness.processes import Process, until

FALLING = np.geomspace(2, 0.002, 200)
HOSTILE = "a\x1b[2J\x9b1m\r\u202e" + "損失" * 50


def loss(values=FALLING, name="loss", start=0, **fields):
    return runs.rows(range(start, start + len(values)), np.asarray(values), name, **fields)


def ended(server, *blocks, status="finished", name="by hand", **news):
    with runs.writer(server, name) as writer:
        writer.commit(1, *blocks, ending=Ending(status=status), time=runs.STARTED + 75, **news)
    return writer.id


class Stdout(io.TextIOWrapper):
    def __init__(self, encoding="utf-8", terminal=False):
        super().__init__(io.BytesIO(), encoding)
        self.isatty = lambda: terminal

    @property
    def text(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.fixture
def command(monkeypatch):
    def call(*arguments, status=0, stdout=None):
        monkeypatch.setattr(sys, "stdout", stdout := stdout or Stdout())
        assert main([*map(str, arguments)]) == status
        return stdout.text

    return call


@pytest.fixture(scope="module")
def broken(server):
    weights = np.ones((200, 2, 3))
    weights[120:, 1, 1] = np.nan
    return ended(server, loss(), runs.rows(range(200), {"dense/w": weights}, "params", chain=2))


def test_findings_are_frozen_records_and_the_same_from_a_folder_and_an_address(server, broken):
    (found,) = mc.findings(server.store / broken)

    (on_the_page,) = runs.health(server, broken)["findings"]
    assert dataclasses.asdict(found) == {
        **{key: on_the_page[key] for key in ("kind", "text", "advice", "severity")},
        "consequences": (),
        "series": "params",
        "leaf": "dense/w",
        "element": 4,
        "chain": 2,
        "step": 120,
        "file": None,
        "line": None,
    }
    assert mc.findings(f"{server.url}/runs/{broken}") == [found]
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.step = 0


def test_an_address_is_examined_to_its_last_row_though_that_is_not_committed(server):
    with runs.writer(server) as writer:
        writer.commit(1, loss(), time=time.time())
        assert runs.health(server, writer.id)["findings"] == []
        writer.send(2, loss([np.nan], start=200))
        server.await_run(writer.id, rows=201)

        (found,) = mc.findings(f"{server.url}/runs/{writer.id}")

    assert (found.kind, found.step, found.element) == ("non_finite", 200, None)


def test_no_findings_of_a_run_that_was_not_judged_come_with_a_warning(server, caplog):
    assert mc.findings(server.store / ended(server)) == []
    assert "not judged. It has no rows." in caplog.text


@pytest.mark.parametrize(
    ("blocks", "ending", "status", "words"),
    [
        ([loss()], "finished", 0, "No problems found. loss fell from 2 to 0.002. Judged:"),
        ([loss([*FALLING, np.inf])], "finished", 1, "non_finite: loss is inf at step 200"),
        ([loss()], "failed", 1, "Not judged. It failed"),
        ([], "finished", 2, "Not judged. It has no rows."),
    ],
)
def test_check_exits_with_the_verdict_wherever_it_reads(
    command, server, blocks, ending, status, words
):
    run_id = ended(server, *blocks, status=ending)
    forms = [run_id], [f"{server.url}/runs/{run_id}#x=time"], [run_id, "--store", server.store]

    (said,) = {command("check", *form, status=status) for form in forms}

    assert words in said


def test_warnings_alone_fail_only_a_strict_check(command, server):
    values = np.array(FALLING)
    values[120:123] = 50
    run_id = ended(server, loss(values))

    said = command("check", run_id, status=0)

    assert said == command("check", run_id, "--strict", status=1)
    assert "spike (warning): loss leapt" in said
    assert runs.health(server, run_id)["verdict"] == "warnings"


def test_a_consequence_is_shown_under_its_cause(command, server):
    run_id = ended(server, loss(np.repeat([2.0, 900.0], 100) + np.tile([0, 0.1], 100)))

    (cause,) = mc.findings(server.store / run_id)

    assert (cause.kind, [each.kind for each in cause.consequences]) == ("blow_up", ["not_learning"])
    assert "  It led to not_learning: loss rose" in command("check", run_id, status=1)


def test_check_heeds_what_was_described_and_muted(command, server):
    apart = np.random.default_rng(0).normal(size=(4, 600)) + 9 * np.arange(4)[:, None]
    described = {"state": Description(draws=True)}
    run_id = ended(server, runs.draws({"mu": apart}, "state"), described=described)
    assert "r_hat: " in command("check", server.store / run_id, status=1)

    for finding in runs.health(server, run_id)["findings"]:
        server.http.post(f"/api/runs/{run_id}/mute", json=finding["scope"]).raise_for_status()

    for source in (run_id, server.store / run_id):
        assert re.search(r"No other problems.*Muted:.*r_hat", command("check", source), re.S)


def test_an_error_is_not_taken_for_a_finding(command, broken, server, tmp_path, nowhere, capsys):
    copy = shutil.copytree(server.store / broken, tmp_path / broken)
    (copy / "zarr.json").write_text('{"attributes": {"format": 1}}')

    for arguments in (["absent"], [tmp_path / "absent"], [broken, "--server", nowhere], [copy]):
        assert command("check", *arguments, status=2) == ""
        assert "error: " in capsys.readouterr().err


def test_a_folder_that_says_running_is_believed_only_while_a_server_holds_it(
    command, server, tmp_path
):
    with runs.writer(server) as writer:
        writer.commit(1, loss(), time=time.time())
        copy = shutil.copytree(server.store / writer.id, tmp_path / "store" / writer.id)
        assert "No problems found so far" in command("check", server.store / writer.id)

    assert "nothing seems to be writing it" in " ".join(command("check", copy, status=2).split())
    assert "\nlost · " in command("show", copy, "--follow")


def test_show_gives_status_bars_last_values_and_the_worst_diagnostics(command, server):
    draws = np.random.default_rng(0).normal(size=(4, 500, 3))
    draws[0, :, 1] += 5
    bar = Bar(name="training", chain=0, done=200, total=800, rate=None)
    run_id = ended(server, runs.draws({"z": draws, "s": draws[..., 0]}), loss(), bars=[bar])

    said = command("show", run_id)

    assert said == command("show", server.store / run_id)
    assert said.startswith(f"by hand ({run_id})\nfinished · 0:01:15 · 2,200 rows\n")
    assert re.search(r"\ntraining +25%  █{5}░{15}  200/800\n", said)
    assert re.search(r"\nloss +0.002  █+▇+▆+▅+▄+▃+▂+▁+  step 199 log\n", said)
    assert re.search(rf"\nposterior/s +{draws[:, -1, 0].mean():.4g}  ", said)
    (worst,) = runs.health(server, run_id)["diagnostics"]
    assert re.search(rf"highest R-hat +{worst['r_hat']['value']:.3f}  z\[1\]\n", said)
    assert "\nr_hat: " in said


def test_the_last_value_is_of_the_current_rows_however_long_the_series(command, server):
    replaced = loss(np.full(9_000, 7.0), "x")
    resumed = loss([*np.zeros(5_001), 3.0], "x", start=100, fit=1)

    said = command("show", ended(server, replaced, resumed, loss([1, 2, np.nan], "y")))

    assert re.search(r"\nx +3  \S{20}  step 5,101\n", said)
    assert re.search(r"\ny +NaN  ▁█! +step 2\n", said)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_any_text_stays_plain_and_within_80_columns(command, server, encoding):
    bar = Bar(name=HOSTILE, chain=0, done=2**62, total=2**63 - 1, rate=None)
    block = runs.rows([0, 2**62], {HOSTILE: np.array([-1e308, np.nan])}, HOSTILE)
    run_id = ended(server, block, name=HOSTILE, bars=[bar])

    said = command("show", run_id, stdout=Stdout(encoding))

    assert "non_finite: a\\x1b[2J\\x9b1m\\r\\u202e" in said.replace("\n ", "")
    for line in said.split("\n"):
        assert line.isprintable()
        assert sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) <= 80


@pytest.mark.parametrize("terminal", [False, True])
def test_a_name_is_not_read_as_markup_and_the_list_never_cuts_it(
    command, server, monkeypatch, terminal
):
    for variable, value in {"FORCE_COLOR": "1", "COLUMNS": "50", "TERM": "xterm"}.items():
        monkeypatch.setenv(variable, value)
    run_id = ended(server, loss(), name=(name := "[/b][red]:smile:" + "x" * 100))

    listed, shown = (
        command(*c, stdout=Stdout(terminal=terminal)) for c in (["runs"], ["show", run_id])
    )

    assert re.search(rf"^{run_id} +finished .* 200  {re.escape(name)}$", listed, re.M)
    assert name[:20] in shown
    assert ("\x1b" in listed, "\x1b" in shown) == (terminal, terminal)


def test_check_keeps_its_verdict_though_nobody_reads_it(server):
    reading, writing = os.pipe()
    os.close(reading)
    check = [sys.executable, "-m", "monitor_server", "check", server.store / ended(server, loss())]

    with open(writing, "wb") as closed:
        done = subprocess.run(check, stdout=closed, stderr=subprocess.PIPE)

    assert (done.returncode, done.stderr) == (0, b"")


def test_of_many_scalars_the_loss_comes_first_and_the_rest_on_request(command, server, monkeypatch):
    monkeypatch.setattr(show, "_SCALARS", 3)
    many = runs.rows(
        [0],
        {f"encoder/layer{n}/attention/query/kernel/norm": np.ones(1) for n in range(4)},
        "params",
    )
    folder = server.store / ended(server, many, loss())

    few, every = command("show", folder), command("show", folder, "--all")

    assert few.split("\n\n")[1].startswith("loss ")
    assert "and 2 more scalars; --all shows them" in few
    assert re.findall(r"params/encoder/layer(\d)/attention/query/kernel/norm\n +1 ", every) == [
        *"0123"
    ]


def test_a_complex_scalar_is_shown_by_its_real_part(command, server):
    energy = runs.rows([0, 1], np.array([-4 + 0.5j, -5.2 + 0.5j]), "energy")

    assert re.search(r"Re energy +-5\.2 ", command("show", server.store / ended(server, energy)))


@pytest.mark.parametrize("terminal", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_follow_shows_a_new_finding_and_ends_with_the_run(command, server, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    stdout = Stdout(terminal=terminal)
    with ThreadPoolExecutor() as pool, runs.writer(server) as writer:
        writer.commit(1, loss(), time=time.time())
        following = pool.submit(command, "show", writer.id, "--follow", stdout=stdout)
        until(lambda: "step 199" in stdout.text or following.done())
        writer.commit(2, loss([np.nan], start=200), time=time.time())
        until(lambda: "non_finite" in stdout.text or following.done())
        writer.commit(3, ending=wire.FINISHED)

        said = following.result(60)

    assert "finished · " in said.rpartition("by hand")[2]
    assert ("\x1b[2K" in said, "\x1b" in said) == (terminal, terminal)


def test_none_of_them_imports_jax_or_an_extra(server, tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["jax", "xarray", "arviz", "pandas", "obstore"]))
        import monitor_client as mc
        from monitor_server.cli import main
        assert len(mc.findings(sys.argv[1])) == 1
        assert [main([command, sys.argv[1]]) for command in ("check", "show")] == [1, 0]
    """
    draws = runs.draws({"a": np.random.default_rng(0).normal(size=(4, 1000))})
    run_id = ended(server, draws, loss([1, np.nan]))

    process = Process(tmp_path / "bare.py", code, server.store / run_id).finish()

    process.kill()
    assert "highest R-hat" in process.stdout
