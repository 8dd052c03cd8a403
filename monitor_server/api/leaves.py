"""The routes that read a series' leaves: a sampler's diagnostics, and downloads."""

import asyncio
import re
from collections.abc import Callable
from typing import Annotated
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import FIRST_LEAF
from monitor_client.protocol.records import Array
from monitor_server.dashboard.sampler import plots, table
from monitor_server.dashboard.sampler.answers import Answers, OverloadedError
from monitor_server.dashboard.sampler.draws import Source, Stretch
from monitor_server.dashboard.views import download
from monitor_server.dashboard.views.picture import unreadable
from monitor_server.dashboard.views.subjects import Index, SubjectError, Whole
from monitor_server.dashboard.views.timeline import Timeline
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry
from monitor_server.store.files import OutageError

_FILE_NAME_CHARS = 150

Folder = Annotated[str, Query(description="The series' folder.")]


def add_to(app: FastAPI, registry: Registry) -> None:
    answers = Answers(registry.traffic)

    async def run_with(run_id: str, folder: str) -> LiveRun:
        run = await registry.get(run_id)
        if folder not in run.ledger.record.commit.series:
            raise HTTPException(404, f"The run has no series in the folder {folder!r}.")
        return run

    async def diagnose(
        run_id: str, folder: str, compute: Callable[..., BaseModel], *arguments: object
    ) -> Response:
        run = await run_with(run_id, folder)
        source, live = Source.of(run, folder), run.status == "running"
        key = run.id, run.ledger.record.started, folder, compute, arguments
        try:
            text = await answers.get(key, source.version, live, lambda: compute(source, *arguments))
        except SubjectError as error:
            raise HTTPException(404, str(error)) from None
        except OverloadedError as error:
            raise HTTPException(503, str(error)) from None
        except OutageError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise HTTPException(409, unreadable(error)) from None
        return Response(text, media_type="application/json")

    @app.get("/api/runs/{run_id}/draws/table", response_model=table.Table)
    async def read_table(
        run_id: str, folder: Folder, warmup: Whole | None = None, offset: Index = 0
    ) -> Response:
        """Estimates and diagnostics of a series of draws, from the step warmup on."""
        return await diagnose(run_id, folder, table.summarise, warmup, offset)

    @app.get("/api/runs/{run_id}/draws/plots", response_model=plots.Plots)
    async def read_plots(
        run_id: str,
        folder: Folder,
        leaf: Index,
        other_leaf: Index,
        element: Index = 0,
        other_element: Index = 0,
        warmup: Whole | None = None,
        first_chain: Whole | None = None,
    ) -> Response:
        """The plots of one element of a series of draws, and its pair plot with another."""
        x = Stretch(leaf, element, element + 1)
        y = Stretch(other_leaf, other_element, other_element + 1)
        return await diagnose(run_id, folder, plots.plot, warmup, x, y, first_chain)

    @app.get("/api/runs/{run_id}/leaf.npy", response_class=StreamingResponse)
    async def download_leaf(
        run_id: str, folder: Folder, leaf: Index, chain: Whole = 0, step: Whole | None = None
    ) -> Response:
        """A leaf of one chain at one step, or at all its steps, with those as the first axis."""
        rows = (await run_with(run_id, folder)).ledger.rows(folder)
        series = rows.stored.series
        if leaf >= len(series.leaves):
            raise HTTPException(404, f"The series has {len(series.leaves)} leaves.")
        indices = await asyncio.to_thread(_indices, rows, chain, step)
        if not indices.size:
            at = "" if step is None else f" at step {step}"
            raise HTTPException(404, f"The series has no row of chain {chain}{at}.")
        stem = ".".join(filter(None, [series.name, series.leaves[leaf].path]))
        stem = re.sub(r"[^\w.-]", ".", stem)[:_FILE_NAME_CHARS].lstrip(".")
        name = f"{stem}-chain{chain}{'' if step is None else f'-step{step}'}.npy"
        return StreamingResponse(
            download.pieces(rows, FIRST_LEAF + leaf, indices),
            media_type="application/octet-stream",
            headers={"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"},
        )


def _indices(rows: Rows, chain: int, step: int | None) -> Array:
    standing = Timeline(chain).scan_all(rows)
    return standing.row if step is None else standing.row[standing.step == step].squeeze()
