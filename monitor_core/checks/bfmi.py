"""Finds a chain whose energy drifts slowly, by its E-BFMI. The threshold is ArviZ's.

It measures what drawing a fresh momentum does to the energy, so it says nothing of a sampler that
keeps most of its momentum, such as GHMC. That shows in the kinetic energy, ``energy`` plus ``lp``:
with a fresh momentum it is independent of the last, however badly the chain mixes.
"""

import math

import numpy as np

from monitor_core.analysis import Work, estimates, statistics
from monitor_core.analysis.draws import ELEMENTS
from monitor_core.analysis.rows import look_up
from monitor_core.analysis.statistics import Statistic
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.parameters import values
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, for_each_sampler
from monitor_core.protocol.records import Array

KIND = "bfmi"
RANK = 70
LANE = "slow"
_LOWEST = 0.3
_DOUBT = 10
"""Three standard errors of its logarithm near that threshold, times the root of the draws."""
_KEPT_MOMENTUM, _LAGS = 0.2, (1, 2, 3)
_MORE_THAN_THE_WHOLE = 1.5
_FOLLOWS = 0.5


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    energy = yield from statistics.read(sampler.draws, statistics.ENERGY, sampler.warmup)
    # E-BFMI compares consecutive energies, so it means nothing once they are thinned.
    if not energy or energy.thinned:
        return Report()
    chains, starts = np.unique(energy.index.chain, return_index=True)
    each = zip(np.split(energy.values, starts[1:]), chains.tolist(), strict=False)
    found = [
        (estimates.bfmi(own), chain, len(own)) for own, chain in each if len(own) >= EARLY_DRAWS
    ]
    if not (low := [each for each in found if each[0] < _LOWEST]):
        return Report(judged=["E-BFMI"] if found else [])
    density = yield from statistics.read(sampler.draws, statistics.LOG_DENSITY, sampler.warmup)
    if density and _keeps_momentum(energy.values.astype(float), density.values):
        return Report(notes=[f"{sampler.draws.name}: its momentum persists, so it has no E-BFMI."])
    value, chain, count = min(low)
    if value > _LOWEST * math.exp(-_DOUBT / math.sqrt(count)) and not (
        yield from sampler.has_ended()
    ):
        return Report()
    value = min(value, _LOWEST - 0.01)  # or it could be rounded up to the threshold
    finding = Finding(
        kind=KIND,
        title=f"E-BFMI {value:.2f}",
        text=f"E-BFMI of {sampler.draws.chain_name(chain)} of {sampler.draws.name} is {value:.2f}, "
        f"below {_LOWEST}.{(yield from _leader(sampler, energy, chain))}",
        advice="The energy drifts slowly, so the tails are poorly explored. Reparametrise.",
        series=sampler.draws.name,
        evidence=Evidence(folder=energy.folder, leaf=energy.leaf, chain=chain),
    )
    return Report(findings=[finding])


def _keeps_momentum(energy: Array, density: Array) -> bool:
    kinetic = energy + density
    # If lp has the other sign, the sum is no kinetic energy, and varies more than the whole.
    own, whole = np.ptp(np.nanquantile([kinetic, energy], [0.25, 0.75], axis=1), axis=0)
    if own > _MORE_THAN_THE_WHOLE * whole:
        return False
    ranks = np.argsort(np.argsort(kinetic))
    return any(np.corrcoef(ranks[lag:], ranks[:-lag])[0, 1] > _KEPT_MOMENTUM for lag in _LAGS)


def _leader(sampler: Sampler, energy: Statistic, chain: int) -> Work[str]:
    """A sentence on the element that the energy follows, if there is one."""
    draws = sampler.parameters.sampled((yield from sampler.table()))
    if chain not in draws.chains or not len(draws.elements):
        return ""
    draws, own = (
        draws.only(np.array([draws.chains.index(chain)]), slice(None)),
        energy.index.chain == chain,
    )
    (path,) = yield from values(draws, np.arange(min(len(draws.elements), ELEMENTS)))
    energies = energy.values[own][look_up(energy.index.step[own], draws.table.step[0])[0]]
    columns = np.column_stack([energies, path, np.abs(path - np.median(path, axis=0))])
    ranks = np.argsort(np.argsort(columns, axis=0), axis=0)
    alike = np.abs(np.atleast_2d(np.corrcoef(ranks.T))[0, 1:]) * np.tile(
        np.ptp(path, axis=0) > 0, 2
    )
    name = draws.name(int(np.argmax(alike)) % path.shape[1])
    return f" The energy follows {name}." if alike.max() > _FOLLOWS else ""
