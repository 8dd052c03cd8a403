"""Serves the list of runs and the comparison. These routes may change with the dashboard."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated
from weakref import WeakSet

from fastapi import FastAPI, HTTPException, Query, Response

from monitor_core.analysis.listed import Listed
from monitor_core.analysis.query import QueryError
from monitor_core.store.run import DamagedRunError
from monitor_server.dashboard.sweeps import comparison, listing
from monitor_server.dashboard.sweeps.comparison import (
    ComparedRuns,
    ComparisonRequest,
    Contrast,
    Fit,
)
from monitor_server.dashboard.sweeps.curves import CurvesRequest, GroupCurves, Reductions
from monitor_server.dashboard.sweeps.groups import Members
from monitor_server.dashboard.sweeps.listing import Listing, ListRequest
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.outlines import Outlines
from monitor_server.runs.frozen import FrozenRun
from monitor_server.runs.registry import UnknownRunError
from monitor_server.service import Service

_OPENED_AT_ONCE = 8


def add_to(app: FastAPI, service: Service) -> None:
    roster, registry = service.roster, service.registry
    without_draws: WeakSet[Listed] = WeakSet()  # a run that changes is listed anew

    async def members(asked: ComparedRuns) -> Members:
        try:
            return await asyncio.to_thread(asked.members, await roster.finder())
        except QueryError as error:
            raise HTTPException(422, str(error)) from None

    async def opened(runs: Iterable[Listed]) -> list[FrozenRun]:
        """Those that can be."""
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
        finder = await roster.finder()
        page = await asyncio.to_thread(listing.page_of, finder, roster.summaries, asked)
        await registry.catalog.audit(page.runs, wait=False)
        reports = await asyncio.gather(*map(service.examiner.report, page.runs))
        page.health = {run.id: report for run, report in zip(page.runs, reports, strict=True)}
        return page

    @app.get("/api/comparison")
    async def compare_runs(asked: Annotated[ComparisonRequest, Query()]) -> Contrast:
        """Some runs or their groups, with their results and the settings in which they differ."""
        return await asyncio.to_thread(comparison.contrast, await roster.finder(), asked)

    @app.get("/api/comparison/curves", response_model=GroupCurves)
    async def read_curves(asked: Annotated[CurvesRequest, Query()]) -> Response:
        """One result over time, as the mean and the band of each group."""
        runs, reductions = await members(asked), Reductions(registry.store, asked)
        unknown = await opened(await asyncio.to_thread(reductions.recall, runs))
        groups = await asyncio.to_thread(asked.parted, runs)
        key = asked.model_dump_json(), tuple((k, *(r.id for r in g)) for k, g in groups.items())
        version = tuple((run.started, run.rows, run.results is None) for run in runs)
        live = any(run.status == "running" for run in runs)
        start = lambda: reductions.as_json(groups, unknown)
        text = await service.scheduler.answer(key, version, live, start)
        return Response(text, media_type="application/json")

    @app.get("/api/comparison/fits")
    async def list_fits(asked: Annotated[ComparedRuns, Query()]) -> list[Fit]:
        """Those of the runs that have a sampler's draws."""
        runs = await members(asked)
        frozen = await opened(run for run in runs if run not in without_draws)

        bare: set[str] = set()

        def folders() -> dict[str, str]:
            found: dict[str, str] = {}
            for run in frozen:
                with suppress(OSError, RuntimeError, ValueError):  # its health says so
                    current = Outlines(Cache.of(registry.store, run)).current(run)
                    if draws := current.with_role("draws"):
                        found[run.id] = draws[0].folder
                    else:
                        bare.add(run.id)
            return found

        found = await asyncio.to_thread(folders)
        without_draws.update(run for run in runs if run.id in bare)
        return comparison.fits(runs, found)
