"""The rules of the code's layout that import-linter cannot hold."""

import ast
from collections import Counter, defaultdict

from harness.processes import ROOT

MODULES = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for package in ("monitor_client", "monitor_server")
    for path in (ROOT / package).rglob("*.py")
}


def type_names(module):
    for node in module.body:
        targets = [*getattr(node, "targets", []), getattr(node, "target", None)]
        names = [node.name] if isinstance(node, ast.ClassDef) else []
        names += [target.id for target in targets if isinstance(target, ast.Name)]
        yield from (name for name in names if name[0].isupper() and not name.isupper())


def test_no_package_holds_more_than_eight_modules():
    sizes = Counter(str(path.parent) for path in MODULES)

    assert "monitor_server" in sizes
    assert {package: size for package, size in sizes.items() if size > 8} == {}


def test_every_module_says_what_it_is_for():
    assert [str(path) for path, module in MODULES.items() if not ast.get_docstring(module)] == []


def test_no_type_s_name_means_two_things():
    homes = defaultdict(list)
    for path, module in MODULES.items():
        for name in type_names(module):
            homes[name].append(str(path))

    assert {"Series", "Role"} <= homes.keys()
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_the_write_path_reaches_into_a_ledger():
    packages = {
        path.parts[1]
        for path, module in MODULES.items()
        if any(getattr(node, "attr", None) == "ledger" for node in ast.walk(module))
    }

    assert {"runs"} <= packages <= {"runs", "ingest", "cluster"}
