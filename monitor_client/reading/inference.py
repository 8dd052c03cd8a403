"""``to_arviz``: a run's draws and statistics, aligned, for ArviZ."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monitor_client import extras
from monitor_client.protocol.records import Array
from monitor_client.reading import files
from monitor_client.reading.stored import RunReader, SeriesReader

with extras.needed("arviz"):
    import arviz
    import xarray as xr

from monitor_client.reading import tree


def to_arviz(
    source: object,
    *,
    posterior: str = "posterior",
    warmup: int = 0,
    chains: Sequence[int] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """A run's latest fit, as the installed ArviZ's own type. The coordinate ``draw`` is the step.

    Ragged chains, as of a run that was killed, are trimmed to the steps that all have, with a
    warning.

    >>> import numpy as np, monitor_client as mc
    >>> with mc.run() as run:
    ...     for step in range(10):
    ...         _ = mc.snapshot("posterior", {"mu": np.ones(4)}, step, chain=np.arange(4))
    >>> mc.to_arviz(run.url, warmup=2).posterior["mu"].shape
    (4, 8)

    Args:
        source: As for ``open_run``.
        posterior: The series of draws. For ``fit/posterior``, the statistics are those of
            ``fit/sample_stats``.
        warmup: Leaves out the steps below this.
        chains: The chains to take. By default, all.
        coords: Labels, for each dimension.
        dims: The names of each variable's own dimensions.
    """
    if not isinstance(warmup, int | np.integer) or warmup < 0:
        raise ValueError(
            f"to_arviz(): warmup is {warmup!r}. Pass the number of steps to leave out."
        )
    run = RunReader(files.locate(source))
    prefix, slash, stem = posterior.rpartition("/")
    prefix += slash
    if (draws := _latest(run, posterior)) is None:
        raise ValueError(
            f"to_arviz(): the run has no series {posterior!r} (yet). Pass one of these as "
            f"posterior: {sorted({series.name for series in run.series})}."
        )
    ids = _chains(draws, chains)
    steps = _shared_steps(draws, ids, warmup)
    early = "warmup_" if stem.startswith("warmup_") else ""
    statistics = _latest(run, f"{prefix}{early}sample_stats")
    groups = _aligned(draws, statistics, ids, steps, "")
    if stem == "posterior" and (before := _latest(run, f"{prefix}warmup_posterior")) is not None:
        same_fit = set(before.data_vars) == set(draws.data_vars)
        if same_fit and len(steps := _complete(before, ids)):
            statistics = _latest(run, f"{prefix}warmup_sample_stats")
            groups |= _aligned(before, statistics, ids, steps, "warmup_")

    known = set(_variable_names(draws).values())
    if unknown := sorted(set(dims or {}) - known):
        raise ValueError(f"to_arviz(): dims has {unknown[0]!r}. The variables are {sorted(known)}.")
    groups = {name: _labelled(data, coords or {}, dims or {}) for name, data in groups.items()}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def _latest(run: RunReader, name: str) -> xr.Dataset | None:
    """Of the siblings with this name, the one that was recorded last."""

    def recency(series: SeriesReader) -> tuple[int, float]:
        return series.index["attempt"].read().max(), series.index["wall_time"].read().max()

    siblings = [series for series in run.series if series.name == name]
    siblings = siblings or [series for series in run.series if series.folder == name]
    if len(siblings) > 1:
        return tree.arranged(max(siblings, key=recency))
    return tree.arranged(siblings[0]) if siblings else None


def _mask(data: xr.Dataset) -> xr.DataArray:
    return data[tree.unused("mask", set(map(str, data.data_vars)))]


def _chains(draws: xr.Dataset, chains: Sequence[int] | None) -> list[int]:
    present: list[int] = draws["chain"].values.tolist()
    if chains is None:
        return present
    ids: list[int] = np.ravel(chains).tolist()
    if not ids or not set(ids) <= set(present):
        raise ValueError(f"to_arviz(): chains is {chains!r}. Choose from {present}.")
    return ids


def _complete(data: xr.Dataset | None, chains: list[int]) -> Array:
    """The steps that all of ``chains`` have."""
    if data is None or not np.isin(chains, data["chain"]).all():
        return np.empty(0, np.int64)
    return data["step"].values[_mask(data).sel(chain=chains).values.all(axis=0)]


def _shared_steps(draws: xr.Dataset, chains: list[int], warmup: int) -> Array:
    draws = draws.sel(step=slice(warmup or None, None))
    steps = _complete(draws, chains)
    counts = dict(zip(chains, _mask(draws).sel(chain=chains).values.sum(1).tolist(), strict=True))
    shortest, longest = (pick(counts, key=counts.__getitem__) for pick in (min, max))
    story = (
        f"chain {shortest} has {counts[shortest]:,} draws and chain {longest} has "
        f"{counts[longest]:,}"
    )
    if not len(steps):
        raise ValueError(
            f"to_arviz(): the chains share no step from {warmup} on: {story}. Lower warmup, or "
            "choose chains with chains=[...]."
        )
    if len(steps) < counts[longest]:
        warnings.warn(
            f"The chains are ragged ({story}), so all are trimmed to the {len(steps):,} draws that "
            "they share. To leave short chains out instead, pass chains=[...].",
            stacklevel=3,
        )
    return steps


def _aligned(
    draws: xr.Dataset, statistics: xr.Dataset | None, chains: list[int], steps: Array, kind: str
) -> dict[str, xr.Dataset]:
    groups = {f"{kind}posterior": draws}
    if statistics is not None:
        both = np.intersect1d(steps, _complete(statistics, chains))
        # A killed run may have saved its last draws and not their statistics.
        if len(both) and np.array_equal(both, steps[: len(both)]) and 2 * len(both) > len(steps):
            steps, groups[f"{kind}sample_stats"] = both, statistics
        else:
            warnings.warn(
                f"{statistics.attrs['name']} is left out, since it lacks steps or chains that "
                f"{draws.attrs['name']} has. Record both at the same steps.",
                stacklevel=3,
            )
    return {name: data.sel(chain=chains, step=steps) for name, data in groups.items()}


def _variable_names(data: xr.Dataset) -> dict[str, str]:
    """The user's own names, as far as xarray allows them."""
    names: dict[str, str] = {}
    taken = {"chain", "draw"}
    for key, variable in data.data_vars.items():
        names[str(key)] = tree.unused(variable.attrs["path"].replace("/", ".") or str(key), taken)
        taken.add(names[str(key)])
    return names


def _labelled(
    data: xr.Dataset, coords: Mapping[str, Any], dims: Mapping[str, Sequence[str]]
) -> xr.Dataset:
    variables, labels = {}, {"chain": data["chain"].values, "draw": data["step"].values}
    for key, name in _variable_names(data).items():
        values = data[key].values
        own = list(dims.get(name, ()))
        if len(own) > values.ndim - 2:
            raise ValueError(
                f"to_arviz(): dims gives {name!r} the dimensions {own}, but a draw of it has the "
                f"shape {values.shape[2:]}. Pass a list with a name for each of those axes."
            )
        own += [f"{name}_dim_{axis}" for axis in range(len(own), values.ndim - 2)]
        for dimension, size in zip(own, values.shape[2:], strict=True):
            labels[dimension] = np.asarray(coords.get(dimension, np.arange(size)))
            if len(labels[dimension]) != size:
                raise ValueError(
                    f"to_arviz(): coords has {len(labels[dimension])} labels for {dimension!r}, "
                    f"along which {name!r} has {size} elements. Pass one for each."
                )
        variables[name] = (("chain", "draw", *own), values)
    return xr.Dataset(variables, labels)
