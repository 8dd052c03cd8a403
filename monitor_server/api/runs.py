"""Routes that list, read, change, stop, delete and restore runs, and mute their findings."""

import asyncio
import json
from base64 import b64encode
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Self

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, model_validator

from monitor_core import masking
from monitor_core.protocol import limits
from monitor_core.protocol.layout import METADATA
from monitor_core.protocol.messages import Controls
from monitor_core.protocol.records import Count, Description, Name, RunUpdate, Scope, VisibleName
from monitor_core.store.files import OutageError
from monitor_core.store.reader import small_files
from monitor_core.store.record import BinnedRun, RunPatch
from monitor_core.store.run import DamagedRunError
from monitor_server.cluster.bus import BusError
from monitor_server.diagnostics.scheduler import OverloadedError
from monitor_server.runs import summaries
from monitor_server.runs.actions import BusyRunError
from monitor_server.runs.registry import UnknownRunError
from monitor_server.runs.summaries import RunDetail, RunItem, RunPage, RunSummary
from monitor_server.service import Service

_STATUS_OF = {
    UnknownRunError: 404,
    BusyRunError: 409,
    DamagedRunError: 409,
    OutageError: 503,
    BusError: 503,
    OverloadedError: 503,
}
_MISSING: dict[int | str, dict[str, Any]] = {404: {"description": "No such run"}}
_REFUSED = _MISSING | {409: {"description": "Not in the run's present state; detail says why"}}
_FAULTS = 10
_CATCH_UP_SECONDS = 5.0
_NO_STORE = {"Cache-Control": "no-store"}

_Tags = Annotated[tuple[VisibleName, ...], Field(max_length=limits.TAGS)]


class RunChanges(RunUpdate):
    """What is null or left out stays as it is. Tags and the note replace the old ones."""

    name: VisibleName | None = None
    add_tags: _Tags | None = Field(default=None, description="The run keeps its other tags.")
    remove_tags: Annotated[tuple[Name, ...], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if all(value is None for _, value in self):
            raise ValueError("nothing is changed. Send name, tags, add_tags, note or config")
        if not isinstance(self.config, dict | None):
            raise ValueError("config must be an object, with a name for each setting")
        return self


class Describing(BaseModel):
    """What is null or left out is no longer said of the series. Its labels stay."""

    series: Name = Field(description="Its name.")
    draws: bool | None = None
    warmup: Count | None = None


class Muting(Scope):
    """A finding's scope."""

    muted: bool = True


def add_to(app: FastAPI, service: Service) -> None:
    registry, actions = service.registry, service.actions

    def refuse(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, _STATUS_OF[type(error)])

    for kind in _STATUS_OF:
        app.add_exception_handler(kind, refuse)

    @app.exception_handler(RequestValidationError)
    async def reject(_: Request, error: RequestValidationError) -> Response:
        """FastAPI's own answer repeats the input, which may be large or secret.

        Below a field, so may a fault's place.
        """
        faults = [
            {"type": each["type"], "loc": each["loc"][:2], "msg": each["msg"]}
            for each in error.errors()[:_FAULTS]
        ]
        return Response(json.dumps({"detail": faults}), 422, media_type="application/json")

    @app.get("/api/runs")
    async def list_runs(
        offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1)] = 100
    ) -> RunPage:
        """One page of the runs in the store."""
        runs, end = await registry.summaries(), offset + limit
        if await registry.catalog.audit(runs[offset:end], wait=True):
            runs = await registry.summaries()
        items = [RunItem.of(run, service.search_index.results(run)) for run in runs[offset:end]]
        return RunPage(runs=items, total=len(runs), next=end if end < len(runs) else None)

    @app.get("/api/runs/{run_id}", responses=_MISSING)
    async def read_run(run_id: str) -> RunDetail:
        """A run's status, progress, config and series."""
        try:
            return summaries.detail(await registry.get(run_id))
        except DamagedRunError as error:
            return RunDetail(**dict(summaries.of_damaged(run_id, str(error))))

    @app.patch("/api/runs/{run_id}", responses=_REFUSED)
    async def change_run(run_id: str, changes: RunChanges) -> RunSummary:
        """Changes a run's name, tags or note, or adds to its config. Its id stays."""
        patch = RunPatch(
            revision=await asyncio.to_thread(masking.update, changes),
            add_tags=tuple(map(masking.name, changes.add_tags or ())),
            remove_tags=changes.remove_tags or (),
        )
        if patch != RunPatch():
            await actions.patch(run_id, patch)
        if changes.name:
            return await actions.rename(run_id, masking.name(changes.name))
        return summaries.summary(await registry.get(run_id))

    @app.post("/api/runs/{run_id}/describe", status_code=204, responses=_REFUSED)
    async def describe_series(run_id: str, describing: Describing) -> None:
        """Says whether a series is a sampler's draws, and at which step its warm-up ends."""
        described = {
            describing.series: Description(draws=describing.draws, warmup=describing.warmup)
        }
        await actions.patch(run_id, RunPatch(described=described))

    @app.post("/api/runs/{run_id}/mute", status_code=204, responses=_REFUSED)
    async def mute_finding(run_id: str, muting: Muting) -> None:
        """Leaves a finding out of this run's health or, with muted false, takes it back in."""
        scope = Scope(**dict(muting))
        patch = RunPatch(mute=scope) if muting.muted else RunPatch(unmute=scope)
        await actions.patch(run_id, patch)

    @app.delete("/api/runs/{run_id}", status_code=204, responses=_REFUSED)
    async def delete_run(run_id: str) -> None:
        """Deletes a run that is not running, for good."""
        await actions.delete(run_id)

    @app.post("/api/runs/{run_id}/bin", status_code=204, responses=_REFUSED)
    async def put_in_bin(run_id: str) -> None:
        """Deletes a run that is not running, and keeps it in the bin for some days."""
        await actions.delete(run_id, to_bin=True)

    @app.get("/api/bin")
    async def list_bin() -> list[BinnedRun]:
        """The runs that can be restored, the latest to be deleted first."""
        return await asyncio.to_thread(registry.store.binned)

    @app.post("/api/bin/{run_id}/restore", status_code=204, responses=_REFUSED)
    async def restore_run(run_id: str) -> None:
        """Brings a run back from the bin, as it was."""
        await actions.restore(run_id)

    @app.delete("/api/bin/{run_id}", status_code=204, responses=_MISSING)
    async def purge_run(run_id: str) -> None:
        """Deletes a run from the bin, for good."""
        await actions.purge(run_id)

    @app.post("/api/runs/{run_id}/stop", status_code=202, responses=_REFUSED)
    async def stop_run(run_id: str) -> None:
        """Makes should_stop() true in a run that listens for it."""
        await actions.control(run_id, Controls(stop=True))

    @app.get("/api/runs/{run_id}/zarr/{key:path}", responses=_MISSING, response_class=Response)
    async def read_file(run_id: str, key: str) -> Response:
        """A file of the run's Zarr group, such as zarr.json. open_run reads through this."""
        if (
            key == METADATA
            and (run := registry.writing.get(run_id))
            and run.committer.is_holding_back
        ):
            with suppress(TimeoutError):
                await asyncio.wait_for(run.drain(), _CATCH_UP_SECONDS)
        if (data := await registry.read_file(run_id, key)) is None:
            raise HTTPException(404, "The run has no such file.")
        return Response(data, media_type="application/octet-stream", headers=_NO_STORE)

    @app.get("/api/runs/{run_id}/small-files", responses=_MISSING, response_model=dict[str, str])
    async def read_small_files(run_id: str) -> Response:
        """By key and in Base64, files of the run's Zarr group that are not worth a request each."""

        def read() -> Response:
            store = registry.store
            found = small_files(store.files(run_id).place, partial(store.read_file, run_id))
            texts = {key: b64encode(data).decode() for key, data in found.items()}
            return JSONResponse(texts, headers=_NO_STORE)

        await registry.check_known(run_id)
        return await asyncio.to_thread(read)
