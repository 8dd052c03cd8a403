"""``list_runs`` gives the runs of a server, a folder or a bucket, with their results."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlencode, urlsplit

from pydantic import TypeAdapter

from monitor_client import connection, notices
from monitor_client.reading import health
from monitor_client.reading.sources import Served
from monitor_core import extras, lease, settings
from monitor_core.analysis import finish
from monitor_core.analysis.search import VERDICT, Finder, Listed, QueryError, asks_of_health, parse
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import ASPECTS, FIGURES, Outcome, Results
from monitor_core.health import outcome
from monitor_core.health.examination import Memo
from monitor_core.health.findings import Report, of_damage
from monitor_core.protocol.layout import LEASES, METADATA
from monitor_core.protocol.records import Annotations, Description
from monitor_core.settings import Server
from monitor_core.store import aside, damage, s3
from monitor_core.store.files import RUN_NOTES, InBucket, OnDisk, Place
from monitor_core.store.reader import RunReader
from monitor_core.store.record import RunRecord

if TYPE_CHECKING:
    import pandas as pd

_PAGE = 1_000
_READS_AT_ONCE = 16
_IDS_IN_A_REQUEST = 100
_OUTCOMES = TypeAdapter(dict[str, Outcome | None])
_EXACT_IN_A_FLOAT = 2**53
_DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError)


def list_runs(query: str = "", *, source: object = None, by_chain: bool = False) -> "pd.DataFrame":
    """The runs that match a search, newest first, as a DataFrame that is indexed by their ids.

    Its columns are ``name``, ``status``, ``started``, ``tags``, ``verdict``, ``config.<dotted
    key>`` for each setting and, for each scalar, ``<result>`` (its last value, or a draw's mean),
    ``<result>.min`` and ``<result>.max``. Of several chains, each is the mean of theirs. A sweep
    under ``vmap`` shows its best group, which ``best`` names. A sampler also has ``divergences``,
    ``r_hat`` (the highest), ``ess`` (the lowest) and ``ess_per_gradient``.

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
        by_chain: Gives a row for each chain, with its own settings and results. The index is then
            the id and the chain. ``verdict``, ``r_hat`` and ``ess`` stay those of the whole run.
    """
    with extras.needed("pandas"):
        import pandas as pd
    if not isinstance(query, str):
        raise TypeError(
            f'list_runs(): query must be a search such as "lr<1e-3", not {query!r}. Pass a '
            "store or a server as source=."
        )
    parse(query)  # before the reading, which may be slow
    store = _locate(source)
    runs = find(store, _read(store), query, by_chain=by_chain, judged=True)
    index = pd.Index([run.id for run in runs], name="id", dtype=str)
    if by_chain:
        index = pd.MultiIndex.from_arrays([index, [x.chain for x in runs]], names=["id", "chain"])
    columns = {name: pd.Series(cells, index, _dtype(cells)) for name, cells in _columns(runs)}
    columns["started"] = pd.to_datetime(columns["started"].astype(float), unit="s", utc=True)
    return pd.DataFrame(columns, index)


def find(
    store: Server | Path | InBucket,
    runs: Sequence[Listed],
    query: str,
    by_chain: bool = False,
    judged: bool = False,
) -> Sequence[Listed]:
    """Health and chains take a while to read, so only those of runs that may match are read."""
    wanted = set(runs)
    if not (by_chain or asks_of_health(query)):
        wanted = set(Finder(runs).find(query))
    else:
        with suppress(QueryError):  # it may name a setting of the lanes
            wanted = {
                *Finder(runs).find(query, however_they_did=True),
                *(x for x in runs if x.lanes),
            }
    parts = {run: [run] for run in runs}
    places = {run: _place(store, run.id) for run in runs if run in wanted}
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        if judged or asks_of_health(query):
            outcomes = (
                _served_outcomes(store, [run.id for run in places])
                if isinstance(store, Server)
                else pool.map(partial(_stored_outcome, store), places.values())
            )
            for run, own in zip(places, outcomes, strict=True):
                parts[run] = [replace(run, outcome=own)]
        if by_chain:
            for run, results in zip(
                places, pool.map(_results_by_chain, places.values()), strict=True
            ):
                parts[run] = parts[run][0].chains(results)
    return Finder(chain.from_iterable(parts.values())).find(query)


def _place(store: Server | Path | InBucket, run_id: str) -> Place:
    if isinstance(store, InBucket):
        return replace(store, folder=f"{run_id}/")
    return Served(store, run_id) if isinstance(store, Server) else OnDisk(store / run_id)


def _served_outcomes(server: Server, run_ids: list[str]) -> Iterator[Outcome | None]:
    for start in range(0, len(run_ids), _IDS_IN_A_REQUEST):
        found: dict[str, Outcome | None] = dict.fromkeys(run_ids[start : start + _IDS_IN_A_REQUEST])
        waiting = list(found)
        while waiting:
            path = f"api/outcomes?{urlencode({'id': waiting}, doseq=True)}"
            found |= (answer := _OUTCOMES.validate_json(connection.request(server, "GET", path)))
            waiting = [run_id for run_id, own in answer.items() if own is None]
        yield from found.values()


def _stored_outcome(store: Path | InBucket, place: Place) -> Outcome | None:
    """From the report that a server has saved, if that is of the run as it is now."""
    try:
        status = health.stored_status(place, record := _record(place))
        with suppress(FileNotFoundError, ValueError, KeyError):
            root = OnDisk(store) if isinstance(store, Path) else store
            saved = json.loads(root.fetch(f"{RUN_NOTES}/{place.run_id}/{outcome.NOTE}"))
            if saved["digest"] == outcome.fingerprint(status, outcome.HealthInputs.of(record)):
                return outcome.of(Report.model_validate(saved["diagnosis"]["report"]))
        return outcome.of(health.stored_report(RunReader(place), status, Memo()))
    except _DAMAGE as error:
        return outcome.of(of_damage(str(error)))


def _results_by_chain(place: Place) -> dict[int, Results]:
    try:
        return finish(Tally().by_chain(RunReader(place).current))
    except _DAMAGE as error:
        notices.warn(f"run {place.run_id} is listed without results, as it is damaged: {error}")
        return {0: {}}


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
    described = {name: Description(**x) for name, x in item.get("described", {}).items()}
    return _listed(item["id"], item | {"described": described}, item["rows"], results)


def _locate(source: object) -> Server | Path | InBucket:
    if source is not None and not (isinstance(source, str | os.PathLike) and source):
        raise TypeError(
            f"list_runs(): source is {source!r}. Pass a server's address, a store's folder, or "
            "s3://bucket/prefix."
        )
    text = None if source is None else os.fspath(source)
    if text and text.startswith("s3://"):
        return InBucket(s3.connect(text), text.rstrip("/"))
    if text and text.startswith("file://"):
        return Path(unquote(urlsplit(text).path))
    if text and not _is_address(text):
        return Path(text).expanduser().absolute()
    server = settings.server(text)
    return Path(server.store) if server.store else server


def _read(store: Server | Path | InBucket) -> list[Listed]:
    if isinstance(store, InBucket):
        runs = _of_places(_place(store, name) for name in s3.folders(store.store, store.url))
    else:
        runs = _of_folder(store) if isinstance(store, Path) else _of_server(store)
    return sorted(runs, key=lambda run: (run.started, run.id), reverse=True)


def _is_address(text: str) -> bool:
    return "://" in text or (not os.path.exists(text) and bool(re.match(r"[^/]+:\d+(/|$)", text)))


def _of_folder(folder: Path) -> list[Listed]:
    if (folder / METADATA).is_file():
        raise ValueError(f"{folder} is one run. Pass its store, {folder.parent}.")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"There is no folder {folder}. Pass the server's --store, or its address as host:port."
        )
    lease.held((folder / LEASES).glob("[!.]*"))  # so that no run's status need wait by itself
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
    results = compute_results(place) if record.results is None else record.results
    fields = vars(record) | {
        "status": health.stored_status(place, record),
        "described": record.aims,
    }
    return _listed(place.run_id, fields, sum(commit.rows.values()), results)


def _record(place: Place) -> RunRecord:
    return RunRecord.of(aside.read_attributes(place.fetch))


def _listed(run_id: str, fields: dict[str, Any], rows: int, results: Results | None) -> Listed:
    return Listed(
        run_id,
        **{key: fields[key] for key in ("name", "status", "started", "updated")},
        rows=rows,
        **dict(Annotations.of(fields)),
        config=fields.get("config"),
        results=results,
        described=fields["described"],
    )


def _columns(runs: Sequence[Listed]) -> Iterator[tuple[str, list[Any]]]:
    fixed = {name: [getattr(run, name) for run in runs] for name in ("name", "status", "started")}
    fixed["tags"] = [list(run.tags) for run in runs]
    fixed["verdict"] = [run.value(VERDICT) for run in runs]
    if any(run.best_chain is not None for run in runs):
        fixed["best"] = [run.lane_name if run.best_chain is not None else None for run in runs]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        fixed[key] = [run.settings.get(key) for run in runs]
    yield from fixed.items()
    scalars = dict.fromkeys(name for run in runs for name in run.scalars)
    figures = (name for name in FIGURES if any(name in run.figures for run in runs))
    for name in dict.fromkeys([*figures, *scalars]):
        for aspect in ASPECTS if name in scalars else ASPECTS[:1]:
            key = f"{name}.{aspect}"
            column = name if aspect == "last" and name not in fixed else key
            yield column, [run.result(key) for run in runs]


def _dtype(cells: list[Any]) -> type | None:
    """pandas would make floats of large integers that stand beside a float or a gap."""
    large = any(isinstance(cell, int) and abs(cell) > _EXACT_IN_A_FLOAT for cell in cells)
    return object if large and not all(isinstance(cell, int) for cell in cells) else None
