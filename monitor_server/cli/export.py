"""``export``: a run as one file, in the format that the file's name says."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from monitor_client import connection
from monitor_client.reading import export, health
from monitor_client.reading.sources import Served
from monitor_core.analysis import finish
from monitor_core.health.examination import Memo
from monitor_core.store.files import Place
from monitor_core.store.reader import RunReader

if TYPE_CHECKING:
    from xarray import DataTree

_REPORT_SECONDS = 3600.0


def write(place: Place, path: Path, wanted: list[str]) -> str:
    """Says what it wrote. The file appears only once it is whole."""
    writers: dict[str, Callable[[Place, Path], str]] = {
        ".npz": partial(_rows, ".npz", wanted),
        ".csv": partial(_rows, ".csv", wanted),
        ".nc": _netcdf,
        ".html": _report,
    }
    if (suffix := path.suffix.lower()) not in writers:
        raise ValueError(
            f"{path} says no format that is known. End its name in .npz or .csv for the rows, .nc "
            "for ArviZ, or .html for a report."
        )
    if wanted and suffix in (".nc", ".html"):
        raise ValueError(f"A {suffix} file is of the whole run. Leave out --series.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Make it first.")
    draft = path.with_name(f".{path.name}.part")
    try:
        written = writers[suffix](place, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return written


def _rows(suffix: str, wanted: list[str], place: Place, path: Path) -> str:
    run = RunReader(place)
    series = list(run.series.values())
    if wanted:
        known = {name for each in series for name in (each.name, each.folder)}
        if unknown := [name for name in wanted if name not in known]:
            names = sorted({each.name for each in series})
            raise ValueError(f"The run has no series {unknown[0]!r}. Choose from {names}.")
        series = [each for each in series if each.name in wanted or each.folder in wanted]
    export.write(run.current, series, path, suffix)
    return f"{sum(each.rows for each in series):,} rows"


def _netcdf(place: Place, path: Path) -> str:
    """A run without draws has no form in ArviZ, and is written as ``open_run`` gives it."""
    from monitor_client.reading import netcdf, xarray_tree

    run = RunReader(place)
    if is_fit := bool(run.current.with_role("draws")):
        from monitor_client.reading.arviz_data import to_arviz

        data = to_arviz(place)
        tree: DataTree = netcdf.RunTree.from_dict(netcdf.groups_of(data))
    else:
        tree = xarray_tree.open_run(place)
    report, findings = health.examined(place)
    said = {"run": place.run_id, "name": run.record.name, "config": run.record.config or {}}
    said |= {"verdict": report.verdict, "findings": [vars(each) for each in findings]}
    for node in (tree, tree["posterior"]) if is_fit else (tree,):
        node.attrs.update(said)
    tree.to_netcdf(path)
    return "the fit" if is_fit else "all series"


def _report(place: Place, path: Path) -> str:
    if isinstance(place, Served):
        route = f"{connection.run_path(place.run_id)}/report.html"
        path.write_bytes(connection.request(place.server, "GET", route, _REPORT_SECONDS))
        return "the report"
    from monitor_server.dashboard.report import contents
    from monitor_server.diagnostics.cache import Cache
    from monitor_server.runs import summaries

    run = RunReader(place)
    record, status = run.record, health.stored_status(place, run.record)
    summary = summaries.of_record(place.run_id, record).model_copy(update={"status": status})
    state, info = summaries.stored_state(summary, record), summaries.stored_info(record)
    verdict = health.stored_report(run, status, Memo())
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(Path(folder, "cache"), record.started)
        page = finish(
            contents.report(replace(run.frozen, status=status), state, info, verdict, cache)
        )
    path.write_text(page, encoding="utf-8")
    return "the report"
