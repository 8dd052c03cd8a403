"""Finds chains that are copies of each other, as when they share one PRNG key.

R-hat and ESS take such chains for independent evidence. Chains that began apart need not be equal
yet, so it also counts if they go up and down together, far more than chance explains. Each leaf is
tested by itself, since only one block of a Gibbs sampler may share its key.
"""

import numpy as np

from monitor_core.analysis import Work, estimates
from monitor_core.health.findings import Report
from monitor_core.health.parameters import evenly, some_of, values
from monitor_core.health.sampler import Sampler, for_each_sampler
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array

KIND = "identical_chains"
RANK = 22
LANE = "slow"
_LEAVES, _ELEMENTS, _CHAINS = 16, 8, 256
_DRAWS, _READ_BYTES = (64, 256), 64 * MIB
"""Rows are read whole, so a large model gets fewer."""
_FEWEST_MOVES = 3
_TOGETHER = 0.4
_ERRORS = 6.5
"""Standard errors, which allow for all those pairs and leaves."""
_LAGS = (2, 3)


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    draws = sampler.parameters.sampled((yield from sampler.table()))
    nbytes = sum(leaf.nbytes for leaf in sampler.draws.layout.leaves) * len(draws.chains[:_CHAINS])
    length = int(np.clip(_READ_BYTES // max(nbytes, 1), *_DRAWS))
    draws = draws.only(slice(_CHAINS), slice(-length, None))
    if len(draws.chains) < 2 or draws.length < estimates.FEWEST_DRAWS:
        return Report()
    leaves = [draws.elements.leaves[at] for at in evenly(len(draws.elements.leaves), _LEAVES)]
    copied: dict[int, tuple[Array, Array]] = {}
    for leaf in leaves:
        paths = yield from values(draws, some_of(draws, leaf, _ELEMENTS))
        is_real = draws.elements.series.leaves[leaf].dtype.startswith("float")
        equal = np.tril(_equal(paths) & is_real, -1)
        if (alike := equal | np.tril(_together(paths), -1)).any():
            copied[leaf] = alike, equal
    if not copied:
        return Report()
    leaf, (alike, equal) = next(iter(copied.items()))
    copy, original = np.argwhere(alike)[0]
    first, second = (sampler.draws.chain_name(draws.chains[at]) for at in (original, copy))
    how = "has the same draws as" if equal[copy, original] else "moves in step with"
    where = f" in {sampler.parameters.paths[leaf]}" if len(copied) < len(leaves) else ""
    more = int(alike.any(axis=1).sum()) - 1
    others = f", and {more:,} more {'is a copy' if more == 1 else 'are copies'} too" if more else ""
    finding = sampler.finding(
        kind=KIND,
        title="identical chains",
        text=f"In {sampler.draws.name}, {second} {how} {first}{where}{others}.",
        advice="They share their random numbers, so R-hat and ESS count one chain several times. "
        "Give each chain its own key, from jax.random.split(key, chains).",
        evidence={"leaf": leaf, "element": 0, "chain": draws.chains[copy]},
    )
    finding.leaf = sampler.draws.layout.leaves[leaf].path
    return Report(findings=[finding])


def _equal(paths: Array) -> Array:
    """For each pair of chains. Whole numbers, or a few others, may be so by chance."""
    late = paths[:, paths.shape[1] // 2 :].reshape(len(paths), -1)
    kinds = np.unique(late, axis=0, return_inverse=True)[1].ravel()
    fractions = np.where(np.isfinite(paths) & (paths % 1 != 0), paths, 0)[:, paths.shape[1] // 2 :]
    moves = (np.diff(np.sort(fractions, axis=1), axis=1) != 0).sum(axis=1).max(axis=1)
    return np.asarray((kinds[:, np.newaxis] == kinds) & (moves >= _FEWEST_MOVES))


def _together(paths: Array) -> Array:
    """For each pair of chains, whether the directions of their moves are correlated."""
    signs = np.nan_to_num(np.sign(np.diff(paths, axis=1))).astype(np.float32)
    moves = signs.any(axis=2).sum(axis=1)
    signs -= signs.mean(axis=1, keepdims=True)
    signs /= np.sqrt((signs**2).sum(axis=(1, 2), keepdims=True))
    flat = signs.reshape(len(signs), -1)
    now, *lagged = (flat @ np.roll(signs, lag, 1).reshape(flat.shape).T for lag in (0, *_LAGS))
    # Chains that drift or swing by themselves are alike at any lag.
    excess = now - np.abs(lagged).max(axis=0)
    by_chance = _ERRORS / np.sqrt(np.minimum.outer(moves, moves))
    return np.asarray((excess > _TOGETHER) & (now > by_chance))
