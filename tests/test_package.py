import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

from harness.processes import ROOT


def test_a_wheel_built_from_the_sources_alone_holds_the_dashboard(tmp_path):
    generated = shutil.ignore_patterns(
        ".git", ".venv", "node_modules", "static", "runs", ".*_cache"
    )
    sources = shutil.copytree(ROOT, tmp_path / "sources", ignore=generated)

    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "-q", "--no-deps", "-w", tmp_path, sources], check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        page = wheel.read("monitor_server/static/index.html").decode()
    (script,) = re.findall(r'src="\./(\S+\.js)"', page)
    assert f"monitor_server/static/{script}" in names
    assert any("swagger-ui" in name and name.endswith(".js") for name in names)
    assert {"monitor_client/py.typed", "monitor_core/py.typed"} <= set(names)


def test_the_changelog_begins_with_the_package_s_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    assert re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[0] == version
