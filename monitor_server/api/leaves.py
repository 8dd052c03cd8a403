"""Serves what is read from a series' current rows: the Sampler tab, and downloads."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from monitor_core.analysis import Work, finish
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Stretch
from monitor_core.analysis.query import QUERY_CHARS
from monitor_core.analysis.timeline import Timeline
from monitor_core.health.findings import unreadable
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError
from monitor_server.dashboard import sampler_order, sampler_plots, sampler_table
from monitor_server.dashboard.charts import download
from monitor_server.dashboard.charts.subjects import Index, SubjectError, Whole
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.outlines import Outlines
from monitor_server.runs.frozen import FrozenRun
from monitor_server.service import Service

_FILE_NAME_CHARS = 150

Folder = Annotated[str, Query(description="The series' folder.")]
AllChains = Annotated[
    bool, Query(description="Keeps chains that have barely begun, and cuts the others to them.")
]


def add_to(app: FastAPI, service: Service) -> None:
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
    ) -> Response:
        run, series = await find(run_id, folder)
        said = series.description, series.labels.digest
        key = run.id, run.started, folder, compute, warmup, said, arguments
        live = run.status == "running"

        def as_json() -> Work[str]:
            found = yield from compute(series, series.warmup_end(warmup), *arguments)
            return found.model_dump_json()

        try:
            text = await service.scheduler.answer(key, run.row_count, live, as_json)
        except SubjectError as error:
            raise HTTPException(404, str(error)) from None
        except OutageError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise HTTPException(409, unreadable(error)) from None
        return Response(text, media_type="application/json")

    @app.get("/api/runs/{run_id}/draws/table", response_model=sampler_table.Table)
    async def read_table(
        run_id: str,
        folder: Folder,
        warmup: Whole | None = None,
        offset: Index = 0,
        all_chains: AllChains = False,
        order: Annotated[str, Query(pattern=sampler_order.ORDERS)] = "",
        query: Annotated[str, Query(max_length=QUERY_CHARS)] = "",
        leaf: Index | None = None,
        element: Index = 0,
    ) -> Response:
        """Estimates and diagnostics of a series of draws. By default, warmup is the stored cut.

        The order and the query cover all its elements. With a leaf, the page is the one that has
        its element.
        """
        excerpt = sampler_table.Excerpt(
            order, query, offset, None if leaf is None else (leaf, element)
        )
        cache = Cache.of(service.registry.store, (await find(run_id, folder))[0])
        return await diagnose(
            run_id, folder, sampler_table.summarise, warmup, all_chains, excerpt, cache
        )

    @app.get("/api/runs/{run_id}/draws/plots", response_model=sampler_plots.Plots)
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
    ) -> Response:
        """The plots of one element of a series of draws, and its pair plot with another."""
        x = Stretch(leaf, element, element + 1)
        y = Stretch(other_leaf, other_element, other_element + 1)
        return await diagnose(
            run_id, folder, sampler_plots.plot, warmup, all_chains, x, y, first_chain
        )

    @app.get("/api/runs/{run_id}/leaf.npy", response_class=StreamingResponse)
    async def download_leaf(
        run_id: str, folder: Folder, leaf: Index, chain: Whole = 0, step: Whole | None = None
    ) -> Response:
        """A leaf of one chain at one step, or at all. Steps and repeats make the first axis."""
        _, current = await find(run_id, folder)
        rows, series = current.rows, current.layout
        if leaf >= len(series.leaves):
            raise HTTPException(404, f"The series has {len(series.leaves)} leaves.")
        indices = await asyncio.to_thread(_indices, current, chain, step)
        if not indices.size:
            at = "" if step is None else f" at step {step}"
            raise HTTPException(404, f"The series has no row of chain {chain}{at}.")
        pieces = partial(download.pieces, rows, FIRST_LEAF + leaf, indices)
        if (await service.registry.get(run_id)).damage:  # once it has begun, it cannot be refused
            await asyncio.to_thread(deque, pieces(), 0)
        stem = ".".join(filter(None, [series.name, series.leaves[leaf].path]))
        stem = re.sub(r"[^\w.-]", ".", stem)[:_FILE_NAME_CHARS].lstrip(".")
        name = f"{stem}-chain{chain}{'' if step is None else f'-step{step}'}.npy"
        return StreamingResponse(
            pieces(),
            media_type="application/octet-stream",
            headers={"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"},
        )


def _indices(series: CurrentSeries, chain: int, step: int | None) -> Array:
    finish((timeline := Timeline(chain)).scan_all(series.rows, series.cuts, series.repeats))
    index = timeline.index
    return index.row if step is None else index.row[index.step == step].squeeze()
