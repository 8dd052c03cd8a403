"""Serves the list of runs and the comparison. These routes may change with the dashboard."""

import asyncio
from typing import Annotated

from fastapi import FastAPI, Query

from monitor_server.dashboard.sweeps import listing
from monitor_server.dashboard.sweeps.listing import Listing, ListRequest
from monitor_server.service import Service


def add_to(app: FastAPI, service: Service) -> None:
    roster = service.roster

    @app.get("/api/search")
    async def search_runs(asked: Annotated[ListRequest, Query()]) -> Listing:
        """One page of the runs that match, or of their groups, with their health so far."""
        finder = await roster.finder()
        page = await asyncio.to_thread(listing.page_of, finder, roster.summaries, asked)
        reports = await asyncio.gather(*map(service.examiner.report, page.runs))
        page.health = {run.id: report for run, report in zip(page.runs, reports, strict=True)}
        return page
