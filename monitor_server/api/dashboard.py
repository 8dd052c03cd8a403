"""The dashboard's routes: health, the Sampler tab, downloads, the list of runs and comparisons.

They may change with the dashboard.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Annotated
from urllib.parse import quote
from weakref import WeakSet

from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel

from monitor_core.analysis import Work, finish
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Stretch
from monitor_core.analysis.media import Gallery
from monitor_core.analysis.search import QUERY_CHARS, Finder, Listed, QueryError
from monitor_core.analysis.timeline import Timeline
from monitor_core.analysis.values import Outcome
from monitor_core.health.findings import Report, unreadable
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError
from monitor_core.store.record import FrozenRun
from monitor_core.store.run import DamagedRunError
from monitor_server.dashboard import layers, sampler
from monitor_server.dashboard.charts import media, values
from monitor_server.dashboard.charts.sheets import NamedTrace, csv_pieces
from monitor_server.dashboard.charts.views import Index, SubjectError, Whole
from monitor_server.dashboard.report import contents
from monitor_server.dashboard.sweeps import comparison, listing
from monitor_server.dashboard.sweeps.comparison import (
    ComparedRuns,
    ComparisonRequest,
    Contrast,
    CurvesRequest,
    Fit,
    GroupCurves,
    Reductions,
)
from monitor_server.dashboard.sweeps.groups import Groups
from monitor_server.dashboard.sweeps.listing import Listing, ListRequest
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.runs import summaries
from monitor_server.runs.registry import UnknownRunError
from monitor_server.service import Service

_FILE_NAME_CHARS = 150
_GALLERIES = 64

Folder = Annotated[str, Query(description="The series' folder.")]
AllChains = Annotated[
    bool, Query(description="Keeps chains that have barely begun, and cuts the others to them.")
]

Lane = Annotated[Whole, Query(description="In a sweep, only the group of this lane is taken.")]

_OPENED_AT_ONCE = 8


def add_to(app: FastAPI, service: Service) -> None:
    registry, report = service.registry, service.checker.report
    _add_series_routes(app, service)
    _add_sweep_routes(app, service)

    @app.get("/api/runs/{run_id}/health")
    async def read_health(
        run_id: str, warmup: Whole | None = None, present: bool = False
    ) -> Report:
        """The findings so far. Asking starts an examination. Draws count from the step warmup.

        With present, the answer for a running run waits until its latest row has been examined.
        """
        run = await registry.get(run_id)
        if present and run.status == "running":
            return await service.checker.report_to_present(run, warmup)
        return await report(summaries.summary(run), warmup)

    @app.get("/api/runs/{run_id}/report.html", response_class=HTMLResponse)
    async def download_report(run_id: str) -> Response:
        """The run's page as one file, which needs no server."""
        run = await registry.get(run_id)
        frozen, state, info = run.freeze(), summaries.state(run), summaries.info(run)
        health = await report(state)
        if not health.complete or state.status == "running":
            health = await service.checker.report_to_present(run, None)
        start = partial(
            contents.report, frozen, state, info, health, Cache.of(registry.store, frozen)
        )
        with _refusals():
            page = await service.scheduler.answer((run_id, "report"), object(), False, start)
        return HTMLResponse(page, headers=_attachment(f"{_stem(state.name) or run_id}.html"))


def _stem(name: str) -> str:
    return re.sub(r"[^\w.-]", ".", name)[:_FILE_NAME_CHARS].lstrip(".")


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}


def _summarise_layers(
    series: CurrentSeries, _warmup: int | None, asked: layers.LayersRequest
) -> Work[layers.Layers]:
    return layers.summarise(series, asked)


def _add_series_routes(app: FastAPI, service: Service) -> None:
    async def find(run_id: str, folder: str) -> tuple[FrozenRun, CurrentSeries]:
        run = (await service.registry.get(run_id)).freeze()
        if folder not in run.rows:
            raise HTTPException(404, f"The run has no series in the folder {folder!r}.")
        return run, Outlines(Cache.of(service.registry.store, run)).current(run)[folder]

    async def diagnose(
        run_id: str,
        folder: str,
        compute: Callable[..., Work[BaseModel]],
        warmup: int | None,
        *arguments: object,
        lane: int | None = None,
    ) -> Response:
        run, series = await find(run_id, folder)
        description = series.description, series.labels.digest
        key = run.id, run.started, folder, compute, warmup, description, arguments, lane
        live = run.status == "running"

        def as_json() -> Work[str]:
            own = series if lane is None else series.group_of(lane)
            found = yield from compute(own, series.warmup_end(warmup), *arguments)
            return found.model_dump_json()

        with _refusals():
            text = await service.scheduler.answer(key, run.row_count, live, as_json)
        return Response(text, media_type="application/json")

    @app.get("/api/runs/{run_id}/draws/table", response_model=sampler.Table)
    async def read_table(
        run_id: str,
        folder: Folder,
        warmup: Whole | None = None,
        offset: Index = 0,
        all_chains: AllChains = False,
        order: Annotated[str, Query(pattern=sampler.ORDERS)] = "",
        query: Annotated[str, Query(max_length=QUERY_CHARS)] = "",
        leaf: Index | None = None,
        element: Index = 0,
        lane: Lane = 0,
    ) -> Response:
        """Estimates and diagnostics of a series of draws. By default, warmup is the stored cut.

        The order and the query cover all its elements. With a leaf, the page is the one that has
        its element.
        """
        request = sampler.TableRequest(
            order, query, offset, None if leaf is None else (leaf, element)
        )
        cache = Cache.of(service.registry.store, (await find(run_id, folder))[0])
        return await diagnose(
            run_id, folder, sampler.summarise, warmup, all_chains, request, cache, lane=lane
        )

    @app.get("/api/runs/{run_id}/draws/plots", response_model=sampler.Plots)
    async def read_plots(
        run_id: str,
        folder: Folder,
        leaf: Index,
        other_leaf: Index,
        element: Index = 0,
        other_element: Index = 0,
        warmup: Whole | None = None,
        first_chain: Whole | None = None,
        all_chains: AllChains = False,
        lane: Lane = 0,
    ) -> Response:
        """The plots of one element of a series of draws, and its pair plot with another."""
        x = Stretch(leaf, element, element + 1)
        y = Stretch(other_leaf, other_element, other_element + 1)
        return await diagnose(
            run_id, folder, sampler.plot, warmup, all_chains, x, y, first_chain, lane=lane
        )

    @app.get("/api/runs/{run_id}/layers", response_model=layers.Layers)
    async def read_layers(run_id: str, asked: Annotated[layers.LayersRequest, Query()]) -> Response:
        """Each statistic of each layer of a model, against the step."""
        return await diagnose(run_id, asked.folder, _summarise_layers, None, asked)

    @app.get("/api/runs/{run_id}/line.csv", response_class=StreamingResponse)
    async def download_line(run_id: str, line: Annotated[NamedTrace, Query()]) -> Response:
        """Every current row of a chart's line: its name, chain, step, seconds and value."""
        run, series = await find(run_id, line.folder)
        leaves = series.layout.leaves
        if line.leaf >= len(leaves) or line.element >= leaves[line.leaf].size:
            raise HTTPException(404, "The series has no such element.")
        return StreamingResponse(csv_pieces(series, line, run.started), media_type="text/csv")

    @lru_cache(_GALLERIES)
    def galleries(*_: object) -> dict[object, Gallery]:
        return {}

    @app.get("/api/runs/{run_id}/media")
    async def read_media(run_id: str, asked: Annotated[media.MediaRequest, Query()]) -> media.Media:
        """One step of a text, a table, an image or a video."""
        run, series = await find(run_id, asked.folder)
        known = galleries(run.id, run.started, series.folder, series.version)
        with _refusals():
            return await asyncio.to_thread(media.shown, series, asked, known)

    @app.get("/api/runs/{run_id}/leaf.npy", response_class=StreamingResponse)
    async def download_leaf(
        run_id: str, folder: Folder, leaf: Index, chain: Whole = 0, step: Whole | None = None
    ) -> Response:
        """A leaf of one chain at one step, or at all. Steps and repeats make the first axis."""
        _, current = await find(run_id, folder)
        rows, series = current.rows, current.layout
        if leaf >= len(series.leaves):
            raise HTTPException(404, f"The series has {len(series.leaves)} leaves.")
        if series.leaves[leaf].is_string:
            raise HTTPException(404, "That leaf is no array. Read it with open_run, or export it.")
        indices = await asyncio.to_thread(_indices, current, chain, step)
        if not indices.size:
            at = "" if step is None else f" at step {step}"
            raise HTTPException(404, f"The series has no row of chain {chain}{at}.")
        pieces = partial(values.npy_pieces, rows, FIRST_LEAF + leaf, indices)
        if (await service.registry.get(run_id)).damage:  # once it has begun, it cannot be refused
            await asyncio.to_thread(deque, pieces(), 0)
        stem = _stem(".".join(filter(None, [series.name, series.leaves[leaf].path])))
        name = f"{stem}-chain{chain}{'' if step is None else f'-step{step}'}.npy"
        return StreamingResponse(
            pieces(), media_type="application/octet-stream", headers=_attachment(name)
        )


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except SubjectError as error:
        raise HTTPException(404, str(error)) from None
    except OutageError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise HTTPException(409, unreadable(error)) from None


def _indices(series: CurrentSeries, chain: int, step: int | None) -> Array:
    finish((timeline := Timeline(chain)).scan_all(series.rows, series.cuts, series.repeats))
    index = timeline.index
    return index.row if step is None else index.row[index.step == step].squeeze()


def _add_sweep_routes(app: FastAPI, service: Service) -> None:
    search_index, registry = service.search_index, service.registry
    without_draws: WeakSet[Listed] = WeakSet()  # a run that changes is listed anew

    async def finders(asked: ComparedRuns) -> tuple[Finder, Finder]:
        finder = await search_index.finder(asked.has_lanes, asked.asks_of_health)
        return finder, await search_index.finder() if asked.has_lanes else finder

    async def chosen(asked: ComparedRuns) -> Groups:
        try:
            return await asyncio.to_thread(asked.chosen, *await finders(asked))
        except QueryError as error:
            raise HTTPException(422, str(error)) from None

    async def opened(runs: Iterable[Listed]) -> list[FrozenRun]:
        """Frozen copies of the runs, less any that are missing or damaged."""
        found, waiting = [], iter(runs)

        async def work() -> None:
            for run in waiting:
                with suppress(UnknownRunError, DamagedRunError):
                    found.append((await registry.get(run.id)).freeze())

        await asyncio.gather(*(work() for _ in range(_OPENED_AT_ONCE)))
        return found

    @app.get("/api/search")
    async def search_runs(asked: Annotated[ListRequest, Query()]) -> Listing:
        """One page of the runs that match, or of their groups, with their health so far."""
        finder = await search_index.finder(asked.by_chain, asked.asks_of_health)
        page = await asyncio.to_thread(listing.page_of, finder, search_index.summaries, asked)
        runs = list({run.id: run for run in page.runs}.values())
        await registry.catalog.audit(runs, wait=False)
        reports = await asyncio.gather(*map(service.checker.report, runs))
        for run, report in zip(runs, reports, strict=True):
            search_index.note(run, report)
            page.health[run.id] = report.model_copy(update={"chain_tables": []})
        return page

    @app.get("/api/outcomes")
    async def read_outcomes(id: Annotated[list[str], Query()]) -> dict[str, Outcome | None]:
        """What a list shows of the health of these runs. Ask again for those that are null."""
        asked = set(id)
        runs = [run for run in await registry.summaries() if run.id in asked]
        return dict.fromkeys(run.id for run in runs) | await search_index.outcomes(runs)

    @app.get("/api/comparison")
    async def compare_runs(asked: Annotated[ComparisonRequest, Query()]) -> Contrast:
        """Some runs or their groups, with their results and the settings in which they differ."""
        with suppress(HTTPException):  # the contrast says what is wrong
            ids = {run.id for run in (await chosen(asked)).runs}
            await search_index.outcomes(map(search_index.summaries.__getitem__, ids))
        return await asyncio.to_thread(comparison.contrast, *await finders(asked), asked)

    @app.get("/api/comparison/curves", response_model=GroupCurves)
    async def read_curves(asked: Annotated[CurvesRequest, Query()]) -> Response:
        """One result over time, as the mean and the band of each group."""
        found, reductions = await chosen(asked), Reductions(registry.store, asked)
        runs, groups = found.runs, found.members
        unknown = await opened(await asyncio.to_thread(reductions.recall, runs))
        key = asked.model_dump_json(), tuple((k, *(r.key for r in g)) for k, g in groups.items())
        version = tuple(
            (run.started, run.rows, run.results is None, run.best_chain) for run in runs
        )
        live = any(run.status == "running" for run in runs)
        start = lambda: reductions.as_json(groups, unknown)
        text = await service.scheduler.answer(key, version, live, start)
        return Response(text, media_type="application/json")

    @app.get("/api/comparison/fits")
    async def list_fits(asked: Annotated[ComparedRuns, Query()]) -> list[Fit]:
        """Those of the runs that have a sampler's draws."""
        runs = tuple(run for run in (await chosen(asked)).runs if run.chain is None)
        frozen = await opened(run for run in runs if run not in without_draws)

        bare: set[str] = set()

        def of_each() -> dict[str, list[Fit]]:
            found: dict[str, list[Fit]] = {}
            for run in frozen:
                with suppress(OSError, RuntimeError, ValueError):  # its health says so
                    current = Outlines(Cache.of(registry.store, run)).current(run)
                    if draws := current.with_role("draws"):
                        found[run.id] = comparison.fits_of(run.id, draws[0])
                    else:
                        bare.add(run.id)
            return found

        found = await asyncio.to_thread(of_each)
        without_draws.update(run for run in runs if run.id in bare)
        return comparison.fits(runs, found)
