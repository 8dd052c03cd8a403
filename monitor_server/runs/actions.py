"""What a user can do to a run: rename, change, delete or restore it, or send its loop a control."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from pydantic import JsonValue

from monitor_core.analysis import goals
from monitor_core.analysis.search import CONFIG
from monitor_core.analysis.values import text_of, with_settings
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Controls
from monitor_core.protocol.records import Annotations
from monitor_core.store.files import ForeignError, OutageError
from monitor_core.store.record import BinnedRun, FrozenRun, RunPatch
from monitor_core.store.run import explain
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_BINNED_SETTINGS, _BINNED_CHARS = 200, 80
_BIN_ROUND_SECONDS = 3600.0


class BusyRunError(Exception):
    """The run's state does not allow that; the message says what to do."""


class Actions:
    """Any text may be given as a run's id."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def rename(self, run_id: str, name: str) -> RunSummary:
        while True:
            run = await self._acquire(run_id)
            run.ledger.rename(name)
            await run.drain()
            if not run.superseded:  # or else the name may not have reached the store
                return summaries.summary(run)

    async def patch(self, run_id: str, patch: RunPatch) -> None:
        while True:
            run = await self._acquire(run_id)
            try:
                _check_fits(run.freeze(), patch)
                _check_size(run, patch.revision.config)
                run.ledger.patch(_with_whole_tags(run, patch))
            finally:
                run.touch()  # an ended run is let go here, unless it has changed
            await run.drain()
            if not run.superseded:
                return

    async def control(self, run_id: str, controls: Controls) -> None:
        run = await self._acquire(run_id)
        run.touch()
        _check_supported(run, controls)
        run.ask(controls)

    async def delete(self, run_id: str, to_bin: bool = False) -> None:
        registry = self._registry
        await registry.check_known(run_id)
        async with registry.exclusive(run_id) as run:
            if run:
                if run.status == "running" or run.ledger.dirty:
                    raise BusyRunError(f"Run {run_id} is running. Stop it, and then delete it.")
                run.supersede()
            store, damaged = registry.store, run is None or bool(run.damage)
            try:
                with suppress(FileNotFoundError):
                    if to_bin:
                        await asyncio.to_thread(store.put_in_bin, _bin_entry(run_id, run), damaged)
                    else:
                        await asyncio.to_thread(store.delete, run_id, damaged)
            except ForeignError as error:
                raise BusyRunError(str(error)) from None
            except OutageError:
                raise
            except OSError as error:
                raise BusyRunError(
                    f"Run {run_id} cannot be deleted: {explain(error)}."
                    + " `jax-monitor rm` deletes a run for good, and needs no room." * to_bin
                ) from None
            registry.forget(run_id)

    async def restore(self, run_id: str) -> None:
        await self._take_from_bin(run_id, self._registry.store.restore)
        await self._registry.reread(run_id)

    async def purge(self, run_id: str) -> None:
        await self._take_from_bin(run_id, self._registry.store.purge)

    async def keep_emptying_bin(self) -> None:
        while True:
            with suppress(OSError):
                await asyncio.to_thread(self._registry.store.purge_expired)
            await asyncio.sleep(_BIN_ROUND_SECONDS)

    async def _take_from_bin(self, run_id: str, take: Callable[[str], None]) -> None:
        store = self._registry.store
        async with self._registry.reserved(run_id):
            if not await asyncio.to_thread(store.is_in_bin, run_id):
                raise UnknownRunError(run_id, "bin")
            try:
                await asyncio.to_thread(take, run_id)
            except ForeignError as error:
                raise BusyRunError(str(error)) from None
            except FileNotFoundError:
                raise UnknownRunError(run_id, "bin") from None

    async def _acquire(self, run_id: str) -> LiveRun:
        await self._registry.check_known(run_id)
        return await self._registry.acquire(run_id)


def _bin_entry(run_id: str, run: LiveRun | None) -> BinnedRun:
    known, now = summaries.summary(run) if run else summaries.of_damaged(run_id, ""), time.time()
    listed = known.listed(known.results)
    settings = islice(listed.texts.items(), _BINNED_SETTINGS)
    aim = goals.aim(listed.scalars, listed.described)
    return BinnedRun(
        **dict(known),
        settings={key.removeprefix(CONFIG): text[:_BINNED_CHARS] for key, text in settings},
        result=(aim, text_of(listed.result(f"{aim}.last"))) if aim else None,
        deleted=now,
        expires=now + limits.BIN_DAYS * 86_400,
    )


def _with_whole_tags(run: LiveRun, patch: RunPatch) -> RunPatch:
    if not (patch.add_tags or patch.remove_tags):
        return patch
    if (before := patch.revision.tags) is None:
        before = Annotations.of(dict(run.ledger.record)).tags
    kept = [tag for tag in before if tag not in patch.remove_tags]
    if len(tags := tuple(dict.fromkeys([*kept, *patch.add_tags]))) > limits.TAGS:
        raise BusyRunError(f"Run {run.id} would have over {limits.TAGS} tags. Remove some first.")
    update = patch.revision.model_copy(update={"tags": tags})
    return patch.model_copy(update={"revision": update})


def _check_size(run: LiveRun, added: JsonValue) -> None:
    whole = with_settings(run.ledger.record.config, added)
    if added and len(json.dumps(whole)) > limits.CONFIG_BYTES:
        raise BusyRunError(
            f"The config of run {run.id} would be over {limits.CONFIG_BYTES:,} bytes as JSON. "
            "Add fewer settings."
        )


def _check_fits(run: FrozenRun, patch: RunPatch) -> None:
    names = {rows.stored.series.name for rows in run.rows.values()} | run.described.keys()
    for name in patch.described.keys() - names:
        raise BusyRunError(f"Run {run.id} has no series {name!r}. Pass the name of one.")
    if patch.mute and len(run.muted) >= limits.MUTED:
        raise BusyRunError(f"Run {run.id} has {limits.MUTED:,} muted findings. Unmute some first.")


def _check_supported(run: LiveRun, controls: Controls) -> None:
    if run.status != "running":
        asked = " or ".join(controls.asked)
        raise BusyRunError(f"Run {run.id} is {run.status}, so there is nothing to {asked}.")
    for name in controls.asked:
        if name not in run.activity.supported_controls:
            advice = Controls.model_fields[name].description
            raise BusyRunError(f"Run {run.id} does not listen for a request to {name}. {advice}")
