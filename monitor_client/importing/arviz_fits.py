"""ArviZ's data as a run, with a series for each group and a leaf for each variable.

It needs only xarray, and so reads the files and the objects of ArviZ 0.x and 1 alike.
"""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from monitor_client import labels
from monitor_client.importing.found import Candidate, FoundRun
from monitor_client.labels import OF_EVERY_DRAW
from monitor_core import extras
from monitor_core.analysis.current import DRAWS, STATISTICS, WARMUP
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array, Block, Description, Leaf, Series, StoredDtype

with extras.needed("arviz"):
    import xarray as xr

from monitor_client.reading.netcdf import groups_of

_CLOCK, _DURATION = "perf_counter_start", "perf_counter_diff"  # as PyMC's own samplers record them
_OF_THE_FILE = {"created_at", "creation_library", "creation_library_language", "sample_dims"}
_OF_AN_EXPORT = {"config", "findings", "verdict", "run", "name"}

Groups = Mapping[str, xr.Dataset]
"""By their paths. The root's is empty."""


def of_file(path: Path) -> Candidate:
    def read(advance: Callable[[int], object]) -> FoundRun:
        with extras.needed("arviz"):
            import h5netcdf  # noqa: F401
            import h5py  # noqa: F401
        try:
            with xr.open_datatree(path, engine="h5netcdf", decode_timedelta=False) as tree:
                groups = groups_of(tree.load())
        except Exception as error:  # HDF5's are of many types
            raise ValueError(
                f"{path} is damaged, or is not a netCDF file of ArviZ's ({error}). Save the fit "
                "again with to_netcdf()."
            ) from None
        advance(nbytes)
        return _read(path.stem, str(path), groups, path.stat().st_mtime)

    return Candidate(nbytes := path.stat().st_size, read)


def of_object(data: object) -> Candidate:
    read = partial(_read, "arviz", f"The {type(data).__name__}", groups_of(data), time.time())
    return Candidate(0, lambda _: read())


def _read(name: str, source: str, groups: Groups, otherwise: float) -> FoundRun:
    """``otherwise`` is its time, unless it says when it was made."""
    attributes = dict(groups[""].attrs)
    groups = {path or DRAWS: group for path, group in groups.items() if group.data_vars}
    sampled = [group for group in groups.values() if "draw" in group.dims]
    if not sampled:
        raise ValueError(
            f"{source} has no group with the dimension 'draw', and so no fit. If its chains and "
            "draws are stacked, unstack them first."
        )
    attributes |= groups.get(DRAWS, sampled[0]).attrs
    run = FoundRun(str(attributes.get("name") or name))
    _take_attributes(run, attributes, otherwise)
    clocks = _clocks(groups, run.ended)
    run.started = min([run.ended, *(float(each.min()) for each in clocks.values())])
    digest, room = hashlib.sha256(), limits.LABEL_BYTES
    for path, group in sorted(groups.items(), key=lambda item: (item[0] != DRAWS, item[0])):
        clock = clocks.get(WARMUP if path.startswith(WARMUP) else "")
        if not (block := _block(run, path, group, clock)):
            continue
        description = _description(group, block.series)
        if (room := room - description.nbytes) < 0:
            run.skipped[f"labels of {path} (too many)"] += 1
            room, description = room + description.nbytes, Description(dims=description.dims)
        run.blocks.append(block)
        run.described[path] = description
        # Not of the other groups, so that a fit which has gained some is still the same run.
        if len(run.blocks) == 1:
            digest.update(description.model_dump_json().encode())
            for leaf, column in zip(block.series.leaves, block.values, strict=True):
                digest.update(leaf.path.encode())
                digest.update(np.ascontiguousarray(column).data)
    run.identity = digest.digest()
    return run


def _take_attributes(run: FoundRun, attributes: dict[Any, Any], otherwise: float) -> None:
    run.ended = otherwise
    with suppress(KeyError, ValueError):
        made = datetime.fromisoformat(str(attributes["created_at"]))
        run.ended = made.replace(tzinfo=made.tzinfo or UTC).timestamp()
    for key, value in attributes.items():
        if str(key).endswith("_version"):
            library = str(key).removesuffix("_version")
            run.versions[str(attributes.get(library, library))] = str(value)
        elif key not in _OF_THE_FILE | _OF_AN_EXPORT:
            run.config[str(key)] = value
    if "config" in attributes:
        try:
            run.config |= dict(json.loads(attributes["config"]))
        except (TypeError, ValueError):
            run.config["config"] = attributes["config"]


def _clocks(groups: Groups, ended: float) -> dict[str, Array]:
    """When each draw was made, for the warm-up and for the rest, if the sampler has said."""
    found = {}
    for stage in ("", WARMUP):
        statistics = groups.get(stage + STATISTICS, xr.Dataset())
        if all(
            set(statistics.get(name, xr.DataArray()).dims) == {*OF_EVERY_DRAW}
            for name in (_CLOCK, _DURATION)
        ):
            times = (statistics[_CLOCK] + statistics[_DURATION]).transpose(*OF_EVERY_DRAW).values
            if times.size and np.isfinite(times).all():
                found[stage] = times.astype(float)
    last = max((times.max() for times in found.values()), default=0)
    return {stage: ended + (times - last) for stage, times in found.items()}


def _block(run: FoundRun, name: str, group: xr.Dataset, clock: Array | None) -> Block | None:
    """A group without draws, such as the observed data, is one row."""
    has_draws = "draw" in group.dims
    shape = (group.sizes.get("chain", 1), group.sizes["draw"]) if has_draws else (1, 1)
    leading = [axis for axis in OF_EVERY_DRAW if axis in group.dims and has_draws]
    leaves, columns = [], []
    for key, variable in group.data_vars.items():
        if variable.dtype.name not in get_args(StoredDtype):
            run.skipped[f"{name}/{key} (not numbers)"] += 1
        elif not set(leading) <= set(variable.dims) or 0 in shape:
            run.skipped[f"{name}/{key} (no value for each draw)"] += 1
        else:
            values = variable.transpose(*leading, ...).values
            own = values.shape[len(leading) :]
            leaves.append(
                Leaf(path=str(key), dtype=cast(StoredDtype, values.dtype.name), shape=own)
            )
            columns.append(values.reshape(shape[0] * shape[1], *own))
    if not leaves:
        return None
    chains, steps = (
        _numbers(run, group, axis) if axis in leading else np.zeros(1, np.int64)
        for axis in OF_EVERY_DRAW
    )
    # Where all are equal, nothing speaks of an ESS for each second.
    times = clock if clock is not None and clock.shape == shape else np.full(shape, run.ended)
    index = np.tile(steps, len(chains)), np.repeat(chains, len(steps)), times.ravel()
    return Block(Series(name=name, leaves=tuple(leaves)), (*index, *columns))


def _numbers(run: FoundRun, group: xr.Dataset, axis: str) -> Array:
    """Of the chains or the draws. Their own, if those are whole and rising."""
    own = group[axis].values
    if own.dtype.kind in "iu" and own.min() >= 0 and own.max() < 2**31:
        own = own.astype(np.int64)
        if (np.diff(own if axis == "draw" else np.sort(own)) > 0).all():
            return own
    run.skipped[f"labels of {axis} (numbered from 0 instead)"] = len(own)
    return np.arange(len(own))


def _description(group: xr.Dataset, series: Series) -> Description:
    dims: dict[str, list[str]] = {}
    for leaf in series.leaves:
        every = group[leaf.path].dims
        own = [str(x) for x in every if x not in OF_EVERY_DRAW or len(every) == len(leaf.shape)]
        dims |= {leaf.path: own} if own else {}
    found = labels.of_model(dims, {str(name): index for name, index in group.indexes.items()})
    return Description(dims=found.dims or None, coords=found.coords or None)
