"""``list_runs`` gives the runs of a server, a folder or a bucket, with their results."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from monitor_client import connection, notices
from monitor_client.reading import health
from monitor_client.reading.sources import Served
from monitor_core import extras, settings
from monitor_core.analysis import finish
from monitor_core.analysis.search import Finder, Listed, parse
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import ASPECTS, Results, number_of
from monitor_core.protocol.layout import METADATA
from monitor_core.protocol.records import Annotations
from monitor_core.settings import Server
from monitor_core.store import damage, s3
from monitor_core.store.files import InBucket, OnDisk, Place
from monitor_core.store.reader import RunReader
from monitor_core.store.record import RunRecord, decode_group

if TYPE_CHECKING:
    import pandas as pd

_PAGE = 1_000
_READS_AT_ONCE = 16
_EXACT_IN_A_FLOAT = 2**53
_DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError)


def list_runs(query: str = "", *, source: object = None) -> "pd.DataFrame":
    """The runs that match a search, newest first, as a DataFrame that is indexed by their ids.

    Its columns are ``name``, ``status``, ``started``, ``tags``, ``config.<dotted key>`` for each
    setting and, for each scalar, ``<result>`` (its last value), ``<result>.min`` and
    ``<result>.max``. Of several chains, each is the mean of theirs.

    >>> import monitor_client as mc
    >>> for rate in (0.1, 0.5):
    ...     with mc.run("decay", config={"rate": rate}, tags=["first-sweep"]):
    ...         losses = [mc.snapshot("loss", (1 - rate) ** n, step=n) for n in range(3)]
    >>> mc.list_runs("tag=first-sweep loss<0.5")[["config.rate", "loss"]].values.tolist()
    [[0.5, 0.25]]

    Args:
        query: As in the page's search, such as ``"lr<1e-3 val/acc.max>0.9"``.
        source: A server's address, a store's folder, or ``s3://bucket/prefix``. By default the
            server that ``run()`` would use.
    """
    with extras.needed("pandas"):
        import pandas as pd
    if not isinstance(query, str):
        raise TypeError(
            f'list_runs(): query must be a search such as "lr<1e-3", not {query!r}. Pass a '
            "store or a server as source=."
        )
    parse(query)  # before the reading, which may be slow
    runs = Finder(_read(source)).find(query)
    index = pd.Index([run.id for run in runs], name="id", dtype=str)
    columns = {name: pd.Series(cells, index, _dtype(cells)) for name, cells in _columns(runs)}
    columns["started"] = pd.to_datetime(columns["started"].astype(float), unit="s", utc=True)
    return pd.DataFrame(columns, index)


def compute_results(place: Place) -> Results:
    """From the rows of a run whose record has no results. If it is damaged, a warning says so."""
    try:
        return finish(Tally().results(RunReader(place).current))
    except _DAMAGE as error:
        notices.warn(f"run {place.run_id} is listed without results, as it is damaged: {error}")
        return {}


def damage_in(store: Path, run_ids: Sequence[str]) -> dict[str, str]:
    """By run, for those among a list's first that have lost files."""
    found = {}
    for run_id in run_ids[: damage.LISTED_RUNS]:
        place = OnDisk(store / run_id)
        with suppress(OSError, *_DAMAGE):  # whoever read its record has reported that
            if fault := damage.find(place, _record(place).commit.rows):
                found[run_id] = fault
    return found


def served_runs(server: Server) -> Iterator[dict[str, Any]]:
    """As the server lists them."""
    offset, seen = 0, set()
    while offset is not None:
        page = json.loads(
            connection.request(server, "GET", f"api/runs?offset={offset}&limit={_PAGE}")
        )
        yield from (run for run in page["runs"] if run["id"] not in seen)
        seen |= {run["id"] for run in page["runs"]}  # a new run moves the pages
        offset = page["next"]


def from_server_item(item: dict[str, Any]) -> Listed:
    """Of a run as the server lists it."""
    figures = item["results"]
    results = figures and {name: (x["last"], x["min"], x["max"]) for name, x in figures.items()}
    return _listed(item["id"], item, item["rows"], results)


def _read(source: object) -> list[Listed]:
    if source is not None and not (isinstance(source, str | os.PathLike) and source):
        raise TypeError(
            f"list_runs(): source is {source!r}. Pass a server's address, a store's folder, or "
            "s3://bucket/prefix."
        )
    text = None if source is None else os.fspath(source)
    if text and text.startswith("s3://"):
        store, url = s3.connect(text), text.rstrip("/")
        runs = _of_places(InBucket(store, url, f"{name}/") for name in s3.folders(store, url))
    elif text and text.startswith("file://"):
        runs = _of_folder(Path(unquote(urlsplit(text).path)))
    elif text and not _is_address(text):
        runs = _of_folder(Path(text))
    else:
        runs = _of_server(settings.server(text))
    return sorted(runs, key=lambda run: (run.started, run.id), reverse=True)


def _is_address(text: str) -> bool:
    return "://" in text or (not os.path.exists(text) and bool(re.match(r"[^/]+:\d+(/|$)", text)))


def _of_folder(folder: Path) -> list[Listed]:
    folder = folder.expanduser().absolute()
    if (folder / METADATA).is_file():
        raise ValueError(f"{folder} is one run. Pass its store, {folder.parent}.")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"There is no folder {folder}. Pass the server's --store, or its address as host:port."
        )
    runs = _of_places(OnDisk(file.parent) for file in folder.glob(f"*/{METADATA}"))
    newest = [run.id for run in sorted(runs, key=lambda run: -run.started)]
    for run_id, fault in damage_in(folder, newest).items():
        notices.warn(f"run {run_id}: {fault}.")
    return runs


def _of_server(server: Server) -> list[Listed]:
    runs = []
    for item in served_runs(server):
        if item["damaged"]:
            notices.warn(f"run {item['id']}: {item['trouble'].rstrip('.')}.")
        if item["results"] is None and item["started"]:
            runs.append(
                replace(from_server_item(item), results=compute_results(Served(server, item["id"])))
            )
        else:
            runs.append(from_server_item(item))
    return runs


def _of_places(places: Iterable[Place]) -> list[Listed]:
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return [run for run in pool.map(_of_place, places) if run]


def _of_place(place: Place) -> Listed | None:
    try:
        record = _record(place)
    except FileNotFoundError:  # it is deleted, or in the bin
        return None
    except _DAMAGE as error:
        notices.warn(f"the record of run {place.run_id} cannot be read: {error!r}")
        return Listed(place.run_id, place.run_id, "lost", 0, 0)
    commit = record.commit
    results = compute_results(place) if commit.results is None else commit.results
    fields = vars(record) | {"status": health.stored_status(place, record)}
    return _listed(place.run_id, fields, sum(commit.rows.values()), results)


def _record(place: Place) -> RunRecord:
    return RunRecord.of(decode_group(place.fetch(METADATA)))


def _listed(run_id: str, fields: dict[str, Any], rows: int, results: Results | None) -> Listed:
    return Listed(
        run_id,
        **{key: fields[key] for key in ("name", "status", "started", "updated")},
        rows=rows,
        **dict(Annotations.of(fields)),
        config=fields.get("config"),
        results=results,
    )


def _columns(runs: Sequence[Listed]) -> Iterator[tuple[str, list[Any]]]:
    fixed = {name: [getattr(run, name) for run in runs] for name in ("name", "status", "started")}
    fixed["tags"] = [list(run.tags) for run in runs]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        fixed[key] = [run.settings.get(key) for run in runs]
    yield from fixed.items()
    for name in dict.fromkeys(name for run in runs for name in run.results or ()):
        found = [(run.results or {}).get(name) for run in runs]
        for at, aspect in enumerate(ASPECTS):
            column = name if aspect == "last" and name not in fixed else f"{name}.{aspect}"
            yield column, [number_of(each[at]) if each else None for each in found]


def _dtype(cells: list[Any]) -> type | None:
    """pandas would make floats of large integers that stand beside a float or a gap."""
    large = any(isinstance(cell, int) and abs(cell) > _EXACT_IN_A_FLOAT for cell in cells)
    return object if large and not all(isinstance(cell, int) for cell in cells) else None
