"""Finds transitions that diverged after the warm-up, and says where they gather.

Each divergent draw is ranked among all draws, in every element. If they gather nowhere, those ranks
are uniform. Fisher's method tells how unlikely they are at either end, or at both, and allows for
the number of elements. If the spread of other elements follows that one, there is a funnel.
"""

from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work, divergent, estimates, statistics
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.health.findings import Evidence, Report
from monitor_core.health.parameters import Parameters, evenly, listed, some_of, values
from monitor_core.health.sampler import Sampler, for_each_sampler
from monitor_core.protocol.records import Array

KIND = "divergences"
RANK = 28
LANE = "slow"
_RANKED_DRAWS, _SCREENED_DRAWS = 4000, 64
_BY_CHANCE = 0.01
_FIFTH = 0.2
_ENDS = "below {:.15g}, its lowest fifth", "above {:.15g}, its highest fifth"
_GATHERED = 0.3
"""The least share of them in that fifth."""
_ENOUGH_TO_TELL = 10
_NARROWS, _DEPENDENT_NARROWS = 0.3, 0.15
"""The correlation of a leaf's spread with a scale."""
_PARTNER_LEAVES, _PARTNER_ELEMENTS, _SCALES, _NAMED = 32, 32, 6, 3
_SMALLER_STEPS = "raise the target acceptance rate"


class _Follower(NamedTuple):
    is_centred: bool
    """Whether its prior depends on the scale, and its spread shows that."""
    closeness: float
    leaf: int
    position: int
    """Of the element that shows it best."""


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    diverging = yield from statistics.read(sampler.draws, statistics.DIVERGING, sampler.warmup)
    if not diverging or not len(diverging.values):
        return Report()
    if not (count := int(np.count_nonzero(diverging.values))):
        return Report(judged=["divergences"])
    marked = diverging.index.only(diverging.values != 0)
    first = int(np.argmin(marked.step))
    chain, step = int(marked.chain[first]), int(marked.step[first])
    among = f"{len(diverging.values):,}{' evenly spaced' if diverging.thinned else ''} transitions"
    finding = sampler.finding(
        kind=KIND,
        title=f"{count:,} divergence{'s' if count > 1 else ''}",
        text=f"{count:,} of {among} of {sampler.draws.name} diverged, the first at step {step:,} "
        f"of {sampler.draws.chain_name(chain)}.",
        advice=f"Lower the step size, or {_SMALLER_STEPS}. If they stay, look for a density or a "
        "gradient that jumps, or is not finite.",
        evidence={"chain": chain, "step": step},
    )
    parameters, folder = sampler.parameters, sampler.draws.folder
    draws = _at_most(parameters.sampled((yield from sampler.table())), _RANKED_DRAWS)
    diverged = yield from divergent.draws(sampler.draws, sampler.warmup)
    if not (diverged and draws.length >= estimates.FEWEST_DRAWS and len(draws.elements)):
        return Report(findings=[finding])
    diverged = _at_most(parameters.sampled(diverged), _RANKED_DRAWS)
    if not (place := (yield from _gathering(parameters, draws, diverged))):
        few = diverged.length < _ENOUGH_TO_TELL
        finding.text += (
            f" {'Too few are known to say where they gather' if few else 'They gather nowhere'}."
        )
        finding.advice = (yield from _likely_remedy(parameters, draws)) or finding.advice
        return Report(findings=[finding])
    scale, where = place
    followers = yield from _followers(parameters, draws, scale)
    leaf, element = draws.elements.locate(scale)
    finding.text += f" {where}"
    finding.advice = _remedy(parameters, draws, scale, followers)
    finding.leaf = draws.elements.series.leaves[leaf].path
    finding.evidence = Evidence(folder=folder, leaf=leaf, element=element, chain=chain, step=step)
    if followers:
        leaf, element = draws.elements.locate(followers[0].position)
        finding.partner = Evidence(folder=folder, leaf=leaf, element=element)
    return Report(findings=[finding])


def _at_most(draws: Draws, most: int) -> Draws:
    chains = evenly(len(draws.chains), most // estimates.FEWEST_DRAWS)
    return draws.only(chains, evenly(draws.length, most // max(len(chains), 1)))


def _flat(draws: Draws, positions: Array) -> Work[Array]:
    """With the axes draw and element."""
    return np.asarray((yield from values(draws, positions))).reshape(-1, len(positions))


def _gathering(
    parameters: Parameters, draws: Draws, diverged: Draws
) -> Work[tuple[int, str] | None]:
    """The element's position, and a sentence that says where in it."""
    positions = yield from _suspects(draws, diverged)
    every, own = (yield from _flat(draws, positions)), (yield from _flat(diverged, positions))
    # A chain that stays where it diverged tells of that place only once.
    distinct = np.unique(every, axis=0)
    ranks = _ranks(own, distinct)
    _, same, repeats = np.unique(own, axis=0, return_inverse=True, return_counts=True)
    weights = 1 / repeats[same.ravel()]
    distances = np.stack([ranks, 1 - ranks, 2 * np.minimum(ranks, 1 - ranks)])  # from each place
    score, shares = -2 * weights @ np.log(distances), weights @ (distances < _FIFTH) / weights.sum()
    leaves = np.array([draws.elements.locate(each)[0] for each in positions])
    # The few elements on which others depend are the likeliest, and get half of the allowance.
    is_likely = np.isin(leaves, list(parameters.with_dependents))
    tests = len(distances) * np.where(is_likely, is_likely.sum(), len(draws.elements))
    chance = estimates.special().chdtrc(2 * weights.sum(), score) * tests * (1 + is_likely.any())
    if not (found := (chance < _BY_CHANCE) & (shares >= _GATHERED)).any():
        return None
    strength = found * (score + 2 * np.log(tests.max() / tests))
    end, at = map(int, np.unravel_index(np.argmax(strength), strength.shape))
    share, where = np.mean(distances[end, :, at] < _FIFTH), "in its tails, its outermost fifth"
    if end < len(_ENDS):
        limit = _rounded(np.quantile(distinct[:, at], abs(end - _FIFTH)), distinct[:, at])
        share = np.mean(own[:, at] > limit if end else own[:, at] < limit)
        where = _ENDS[end].format(limit)
    return int(positions[at]), f"{share:.0%} have {draws.name(positions[at])} {where}."


def _rounded(limit: float, draws: Array) -> float:
    """To the fewest digits, from two, that leave about as many draws on either side."""
    candidates = (float(f"{limit:.{digits}g}") for digits in range(2, 16))
    is_near = (x for x in candidates if abs(np.mean(draws < x) - np.mean(draws < limit)) < 0.02)
    return next(is_near, limit)


def _suspects(draws: Draws, diverged: Draws) -> Work[Array]:
    """In a large model: the first elements, and those in which a few divergent draws stand out."""
    if len(draws.elements) <= ELEMENTS:
        return np.arange(len(draws.elements))
    few, pilot, shifts = _at_most(diverged, _SCREENED_DRAWS), _at_most(draws, _SCREENED_DRAWS), []
    for leaf in draws.elements.leaves:
        every = np.arange(draws.elements.series.leaves[leaf].size)
        own, usual = (
            np.concatenate([x for _, x in each.values(leaf, every)], dtype=np.float32)
            for each in (few, pilot)
        )
        shifts.append(np.abs(np.sign(own - np.median(usual, axis=0)).mean(axis=0)))
        yield
    worst = np.argsort(-np.nan_to_num(np.concatenate(shifts)), kind="stable")
    return np.union1d(np.arange(ELEMENTS // 2), worst[: ELEMENTS // 2])


def _ranks(some: Array, every: Array) -> Array:
    """Between 0 and 1, for each element. Equal draws share the mean of their ranks."""
    pairs = zip(np.sort(every.T), some.T, strict=True)
    sums = [np.searchsorted(all_, x) + np.searchsorted(all_, x, "right") for all_, x in pairs]
    return np.asarray((np.transpose(sums) + 1) / (2 * len(every) + 2))


def _followers(parameters: Parameters, draws: Draws, scale: int) -> Work[list[_Follower]]:
    """The leaves, by how closely their spread follows the element at ``scale``."""
    dependents, found = parameters.dependents(draws.elements.locate(scale)[0]), []
    sizes = yield from _flat(draws, np.array([scale]))
    for leaf in sorted(draws.elements.leaves, key=lambda at: at not in dependents)[
        :_PARTNER_LEAVES
    ]:
        if len(positions := np.setdiff1d(some_of(draws, leaf, _PARTNER_ELEMENTS), [scale])):
            own = yield from _flat(draws, positions)
            # Elements with a common mean narrow around that, wherever it is.
            offsets = np.abs(own - np.median(own, axis=int(len(positions) > 2), keepdims=True))
            columns = np.column_stack([sizes, offsets.mean(axis=1), offsets])
            # By their jumps, since any two things seem related in chains that hardly mix.
            jumps = np.diff(_ranks(columns, columns).reshape(*draws.table.row.shape, -1), axis=1)
            alike = np.corrcoef(jumps.reshape(-1, columns.shape[1]).T)[0, 1:]
            whole, *each = np.abs(np.nan_to_num(alike))
            is_centred = leaf in dependents and whole > _DEPENDENT_NARROWS
            found.append(_Follower(is_centred, whole, leaf, int(positions[np.argmax(each)])))
    return sorted(found, reverse=True)


def _remedy(parameters: Parameters, draws: Draws, scale: int, followers: list[_Follower]) -> str:
    name, centred = draws.name(scale), [each.leaf for each in followers if each.is_centred]
    if not (narrow := centred or [each.leaf for each in followers if each.closeness > _NARROWS]):
        return (
            f"The density of {name} may be very steep there, or have an edge. Give it a prior or a "
            f"transform that keeps away from that, or {_SMALLER_STEPS}."
        )
    names = listed([parameters.paths[at] for at in narrow[:_NAMED]], len(narrow) - _NAMED)
    if narrow == [draws.elements.locate(scale)[0]]:
        names = f"the rest of {names}"
    if centred:
        return f"Non-centre {names}: draw a standard variable, and rescale it by {name}."
    if parameters.model.parents is None:
        return f"There is a funnel in {names}. Non-centre that, if {name} sets its scale."
    return (
        f"The spread of {names} changes with {name}. Centre that if it is non-centred, give {name} "
        f"a tighter prior, or {_SMALLER_STEPS}."
    )


def _likely_remedy(parameters: Parameters, draws: Draws) -> Work[str]:
    """A centred hierarchy is a likely cause, wherever they are."""
    advice, closest = "", _NARROWS
    for leaf in [at for at in draws.elements.leaves if at in parameters.with_dependents][:_SCALES]:
        (scale,) = some_of(draws, leaf, 1)
        followers = yield from _followers(parameters, draws, scale)
        if followers and followers[0].is_centred and followers[0].closeness > closest:
            advice = f"{_remedy(parameters, draws, scale, followers)} Or {_SMALLER_STEPS}."
            closest = followers[0].closeness
    return advice
