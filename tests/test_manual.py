"""The manual's code runs, its links lead somewhere, and its API reference is current."""

import inspect
import re
import runpy
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import pytest

import monitor_client as mc

from harness.processes import ROOT

PAGES = [
    ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING", "benchmarks/README")
]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
TUTORIAL = ROOT / "examples" / "tutorial"


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)\n *```", (ROOT / page).read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


def links(page):
    """Those to our own files, each as its path and its anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert not broken, "\n".join(broken)


def test_the_readme_leads_to_every_page_and_the_pages_show_every_picture():
    pictures = set((ROOT / "docs").rglob("*.png"))

    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()
    assert pictures - {target for page in PAGES for target, _ in links(page)} == set()


def test_the_api_reference_is_that_of_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))

    assert generator["TARGET"].read_text(encoding="utf-8") == generator["reference"](), (
        "docs/api.md is out of date. Run `python -m docs.generate_api`, and commit the result."
    )


def test_the_api_reference_shows_each_default_as_a_value():
    signatures = "".join(blocks(ROOT / "docs" / "api.md"))

    assert "tune=1000" in signatures
    assert re.findall(r"\w+=_\w+", signatures) == []


def test_the_api_reference_has_every_public_name():
    headings = re.findall(r"^##+ (?:class )?(\S+)", prose(ROOT / "docs" / "api.md"), re.MULTILINE)
    names = {name for name in mc.__all__ if not isinstance(getattr(mc, name), ModuleType)}
    methods = {name for name, _ in inspect.getmembers(mc.Run, callable) if name[0] != "_"}
    libraries = {name.split(".")[2] for name in headings if name.startswith("mc.integrations.")}

    assert {f"mc.{name}" for name in names} | {f"Run.{name}" for name in methods} <= set(headings)
    assert libraries == set(mc.integrations.__all__)


@pytest.mark.parametrize("steps", [100, pytest.param(10_000, marks=pytest.mark.thorough)])
def test_the_readme_s_loop_records_four_chains_and_ends_green(steps, record, server):
    code, changes = re.subn("steps=10_000", f"steps={steps}", blocks("README.md")[0])
    assert changes == 1

    stored = record(exec, code, {})

    assert stored["posterior"].leaves["mu"].shape == (4 * steps, 8)
    assert server.run(stored.id)["progress"] == {"progress": {"done": steps, "total": steps}}
    kinds = {each.kind for each in mc.findings(stored.folder)}
    assert kinds == ({"ess", "r_hat"} if steps == 100 else set())


@pytest.mark.usefixtures("server")
def test_the_worked_training_has_the_finding_that_the_manual_quotes():
    (code,), (quoted,) = blocks("docs/training.md"), blocks("docs/training.md", "text")
    words = lambda text: re.findall(r"[A-Za-z_]+", re.sub(r"\(.*?\)", "", text))

    exec(code, names := {})

    (found,) = mc.findings(names["run"].url)
    said = [f"{found.kind}: {found.text} {found.advice}"]
    said += [f"It led to {each.kind}: {each.text}" for each in found.consequences]
    assert words(" ".join(said)) == words(quoted)


def lines(code):
    return "\n".join(line.strip() for line in code.splitlines() if line.strip())


def test_the_page_on_sweeps_shows_the_code_of_its_examples():
    for name, block in zip(
        ["rl_sweep", "optuna_study", "hydra_multirun"], blocks("docs/sweeps.md")[1:], strict=True
    ):
        assert lines(block) in lines((ROOT / "examples" / f"{name}.py").read_text())


def test_the_tutorial_shows_the_code_of_its_scripts():
    scripts = [lines(path.read_text()) for path in TUTORIAL.glob("*.py")]
    parts = [part for block in blocks("docs/tutorial.md") for part in block.split("...\n")]

    assert len(parts) >= len(scripts) == 3
    assert [part for part in parts if not any(lines(part) in each for each in scripts)] == []


def assert_the_tutorial_quotes(printed, opening):
    """Without the numbers, which vary with the machine."""
    (quoted,) = (each for each in blocks("docs/tutorial.md", "text") if opening in each)
    words = lambda text: " ".join(re.findall(r"[A-Za-z_]+", text))
    for part in quoted.split("…"):
        assert words(part) in words(printed)


@pytest.mark.thorough
@pytest.mark.usefixtures("server")
def test_the_tutorial_s_sampler_diverges_until_it_is_mended(capfd):
    script = runpy.run_path(str(TUTORIAL / "sampler.py"))

    printed = capfd.readouterr()
    assert_the_tutorial_quotes(printed.err, "found divergences")
    assert mc.findings(script["run"].url) == []
    assert float(printed.out.split()[-1]) == pytest.approx(4.4, abs=0.3)  # the published mean


@pytest.mark.usefixtures("server")
def test_the_tutorial_s_blank_image_is_traced_and_its_sweep_finds_the_best_rate(capfd, monkeypatch):
    training = runpy.run_path(str(TUTORIAL / "training.py"), run_name="__main__")
    assert_the_tutorial_quotes(capfd.readouterr().err, "found non_finite")

    monkeypatch.setitem(sys.modules, "training", SimpleNamespace(**training))  # compiled already
    runs = runpy.run_path(str(TUTORIAL / "sweep.py"))["runs"]

    assert_the_tutorial_quotes(capfd.readouterr().out, "config.rate")
    assert len(runs) == 12
    assert runs.groupby("config.rate")["val/loss"].mean().idxmin() == 0.003
