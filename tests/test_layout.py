"""The rules of the code's layout that import-linter cannot hold."""

import ast

from harness.processes import ROOT

MODULES = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for package in ("monitor_core", "monitor_client", "monitor_server")
    for path in (ROOT / package).rglob("*.py")
}


def test_every_module_says_what_it_is_for():
    assert [str(path) for path, module in MODULES.items() if not ast.get_docstring(module)] == []


def test_only_the_write_path_reaches_into_a_ledger():
    packages = {
        path.parts[1]
        for path, module in MODULES.items()
        if any(getattr(node, "attr", None) == "ledger" for node in ast.walk(module))
    }

    assert {"runs"} <= packages <= {"runs", "ingest", "cluster"}
