"""``to_arviz`` gives a run's latest draws and their statistics in ArviZ's own form."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monitor_client.reading import sources
from monitor_core import extras
from monitor_core.analysis.axes import LabelledAxis, Labelling
from monitor_core.analysis.current import (
    DRAWS,
    GROUPS_OF_DATA,
    GROUPS_OF_EACH_DRAW,
    GROUPS_OF_THE_PRIOR,
    PARTICLE_WEIGHT,
    STATISTICS,
    WARMUP,
    CurrentRun,
    CurrentSeries,
)
from monitor_core.analysis.draws import longest_chains, resample, shared_steps
from monitor_core.analysis.rows import RowIndex
from monitor_core.protocol.records import Array
from monitor_core.store.reader import RunReader

with extras.needed("arviz"):
    import arviz
    import xarray as xr

from monitor_client.reading import xarray_tree


class _Default(int):
    """Tells the default from a 0 that was passed."""


_STORED_CUT = _Default(0)
_Groups = dict[str, tuple[xr.Dataset, Labelling]]


def to_arviz(
    source: object,
    *,
    posterior: str = "posterior",
    warmup: int = _STORED_CUT,
    chains: Sequence[int] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """A run's latest fit, as the installed ArviZ's own type. The coordinate ``draw`` is the step.

    Ragged chains, as of a run that was killed, are trimmed to the steps that all have, with a
    warning that also says how to get the draws that the dashboard takes. Weighted particles, as of
    SMC, are resampled, with the same result each time. A series named as one of ArviZ's other
    groups, such as ``log_likelihood`` or ``observed_data``, becomes that group.

    >>> import numpy as np, monitor_client as mc
    >>> with mc.run() as run:
    ...     for step in range(10):
    ...         _ = mc.snapshot("posterior", {"mu": np.ones(4)}, step, chain=np.arange(4))
    >>> mc.to_arviz(run.url, warmup=2).posterior["mu"].shape
    (4, 8)

    Args:
        source: As for ``open_run``.
        posterior: The series of draws. For ``fit/posterior``, the statistics are those of
            ``fit/sample_stats``. A run without ``posterior`` gives the draws that health judges.
        warmup: Leaves out the steps below this. By default, those of a warm-up that was stated
            with ``describe`` go to the warm-up groups.
        chains: The chains to take. By default, all.
        coords: Labels, for each dimension. By default, those stored with the run.
        dims: The names of each variable's own dimensions. By default, those stored with the run.
    """
    if not isinstance(warmup, int | np.integer) or warmup < 0:
        raise ValueError(
            f"to_arviz(): warmup is {warmup!r}. Pass the number of steps to leave out."
        )
    run = RunReader(sources.locate(source))
    draws = _draws(run.current, posterior)
    ids = _chains(draws, chains)
    stored = draws.warmup_end() if warmup is _STORED_CUT else None
    cut = warmup or stored
    index = draws.index if cut is None else draws.index.only(draws.index.step >= cut)
    if not len(steps := shared_steps(index, ids)):
        raise ValueError(
            f"to_arviz(): the chains share no step from {cut or 0} on: {_lengths(index, ids)}. "
            "Lower warmup, or choose chains with chains=[...]."
        )
    groups = _aligned(run, draws, ids, steps, "")
    if len(steps) < max(_counts(index, ids).values()):
        warnings.warn(_ragged(index, ids, groups[DRAWS][0].sizes["step"]), stacklevel=2)
    if stored is not None:
        if len(steps := shared_steps(draws.index.only(draws.index.step < stored), ids)):
            groups |= _aligned(run, draws, ids, steps, WARMUP)
    elif draws.warmup and len(steps := shared_steps(draws.warmup.index, ids)):
        groups |= _aligned(run, draws.warmup, ids, steps, WARMUP)

    if draws.is_particles and STATISTICS in groups:
        groups |= _resampled(groups)

    for name in (*GROUPS_OF_THE_PRIOR, *GROUPS_OF_DATA):
        if series := draws.beside(name):
            groups[name] = _whole(run, series)

    known = {name for data, _ in groups.values() for name in _variable_names(data).values()}
    if unknown := sorted(set(dims or {}) - known):
        raise ValueError(f"to_arviz(): dims has {unknown[0]!r}. The variables are {sorted(known)}.")
    datasets = {name: _labelled(*each, coords or {}, dims or {}) for name, each in groups.items()}
    for name in datasets.keys() & GROUPS_OF_DATA:
        datasets[name] = datasets[name].isel(chain=0, draw=-1, drop=True)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xr.DataTree.from_dict(datasets)


def _resampled(groups: _Groups) -> _Groups:
    """ArviZ ignores weights. They come out equal, for whoever weighs the draws all the same."""
    weights = groups[STATISTICS][0][PARTICLE_WEIGHT].values
    picks = np.array([resample(own.ravel()) for own in weights])
    found = {}
    for name, (data, labels) in groups.items():
        if name.startswith(WARMUP) or data.sizes["step"] != picks.shape[1]:
            continue
        lanes = np.arange(len(picks))[:, np.newaxis]
        picked = {key: variable.values[lanes, picks] for key, variable in data.data_vars.items()}
        if name == STATISTICS and (weights != weights[:, :1]).any():
            picked[PARTICLE_WEIGHT] = np.zeros_like(weights) + weights.mean(1, keepdims=True)
        found[name] = data.copy(data=picked), labels
    return found


def _draws(run: CurrentRun, name: str) -> CurrentSeries:
    found = run.latest(name) or run.get(name)
    if name == DRAWS and not (found and found.role == "draws"):
        found = next(iter(run.with_role("draws")), found)
    if found is None:
        raise ValueError(
            f"to_arviz(): the run has no series {name!r} (yet). Pass one of these as "
            f"posterior: {sorted(run.names)}."
        )
    return found


def _chains(draws: CurrentSeries, chains: Sequence[int] | None) -> list[int]:
    present: list[int] = np.unique(draws.index.chain).tolist()
    if chains is None:
        return present
    ids: list[int] = np.ravel(chains).tolist()
    if not ids or not set(ids) <= set(present):
        raise ValueError(f"to_arviz(): chains is {chains!r}. Choose from {present}.")
    return ids


def _counts(index: RowIndex, chains: list[int]) -> dict[int, int]:
    found = dict(np.transpose(np.unique(index.chain, return_counts=True)).tolist())
    return {chain: found.get(chain, 0) for chain in chains}


def _lengths(index: RowIndex, chains: list[int]) -> str:
    counts = _counts(index, chains)
    shortest, longest = (pick(counts, key=counts.__getitem__) for pick in (min, max))
    return (
        f"chain {shortest} has {counts[shortest]:,} draws and chain {longest} has "
        f"{counts[longest]:,}"
    )


def _ragged(index: RowIndex, chains: list[int], taken: int) -> str:
    """What was taken, and how to get what the dashboard takes."""
    text = (
        f"The chains are ragged ({_lengths(index, chains)}), so all are trimmed to the draws that "
        f"they share: {_size(chains, taken)}."
    )
    longest = longest_chains(index)
    if longest == sorted(chains) or not len(steps := shared_steps(index, longest)):
        return f"{text} To leave short chains out instead, pass chains=[...]."
    return (
        f"{text} The dashboard leaves the short chains out, and takes "
        f"{_size(longest, len(steps))}. For those, pass chains={longest}."
    )


def _size(chains: list[int], draws: int) -> str:
    return f"{len(chains):,} chain{'s' * (len(chains) > 1)} × {draws:,} draw{'s' * (draws > 1)}"


def _aligned(
    run: RunReader, draws: CurrentSeries, chains: list[int], steps: Array, stage: str
) -> _Groups:
    groups = {stage + DRAWS: draws}
    if statistics := draws.statistics:
        both = np.intersect1d(steps, shared_steps(statistics.index, chains))
        # A killed run may have saved its last draws and not their statistics.
        if len(both) and np.array_equal(both, steps[: len(both)]) and 2 * len(both) > len(steps):
            steps, groups[stage + STATISTICS] = both, statistics
        else:
            warnings.warn(
                f"{statistics.name} is left out, since it lacks steps or chains that "
                f"{draws.name} has. Record both at the same steps.",
                stacklevel=3,
            )
    found = {name: _part(run, series, chains, steps) for name, series in groups.items()}
    for name in GROUPS_OF_EACH_DRAW:
        if series := draws.of_its_fit(name):
            # They are often worked out for only some of the draws.
            if len(own := np.intersect1d(steps, shared_steps(series.index, chains))):
                found[stage + name] = _part(run, series, chains, own)
            elif not stage:
                found[name] = _whole(run, series)
    return found


def _part(
    run: RunReader, series: CurrentSeries, chains: list[int], steps: Array
) -> tuple[xr.Dataset, Labelling]:
    return xarray_tree.arranged(run, series.folder).sel(chain=chains, step=steps), series.labels


def _whole(run: RunReader, series: CurrentSeries) -> tuple[xr.Dataset, Labelling]:
    chains = _chains(series, None)
    return _part(run, series, chains, shared_steps(series.index, chains))


def _variable_names(data: xr.Dataset) -> dict[str, str]:
    """The user's own names, as far as xarray allows them."""
    names: dict[str, str] = {}
    taken = {"chain", "draw"}
    for key, variable in data.data_vars.items():
        names[str(key)] = xarray_tree.unused(
            variable.attrs["path"].replace("/", ".") or str(key), taken
        )
        taken.add(names[str(key)])
    return names


def _labelled(
    data: xr.Dataset,
    stored: Labelling,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> xr.Dataset:
    variables, labels = {}, {"chain": data["chain"].values, "draw": data["step"].values}
    names = _variable_names(data)
    dimensions = xarray_tree.Dimensions({"chain", "draw", *names.values()})
    for at, (key, name) in enumerate(names.items()):
        values = data[key].values
        own = list(dims.get(name, ()))
        if len(own) > values.ndim - 2:
            raise ValueError(
                f"to_arviz(): dims gives {name!r} the dimensions {own}, but a draw of it has the "
                f"shape {values.shape[2:]}. Pass a list with a name for each of those axes."
            )
        axes, shape = list(stored.axes(at)), values.shape[2:]
        for n, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            default = f"{name}_dim_{n}"
            dimension = own[n] if n < len(own) else default if default in coords else axis.dimension
            if dimension != axis.dimension:
                axes[n] = LabelledAxis(dimension)
            if dimension in coords:
                axes[n] = LabelledAxis(dimension, given := coords[dimension or ""])
                if len(given) != size:
                    raise ValueError(
                        f"to_arviz(): coords has {len(given)} labels for {dimension!r}, along "
                        f"which {name!r} has {size} elements. Pass one for each."
                    )
        variables[name] = (("chain", "draw", *dimensions.of(name, shape, axes)), values)
    positions = {dimension: np.arange(size) for dimension, size in dimensions.sizes.items()}
    return xr.Dataset(variables, labels | positions | dimensions.coords)
