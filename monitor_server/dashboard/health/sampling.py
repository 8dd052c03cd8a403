"""Findings about a sampler. The thresholds are those of Vehtari et al. (2021) and of ArviZ."""

import math
from typing import NamedTuple

import numpy as np

from monitor_client.protocol.records import Array
from monitor_server.dashboard.chores import Job
from monitor_server.dashboard.health.findings import Evidence, Finding, Report
from monitor_server.dashboard.sampler import estimates, statistics
from monitor_server.dashboard.sampler.draws import (
    ELEMENTS,
    Draws,
    Source,
    element_name,
    is_real,
    stretches,
)

_R_HAT = 1.01
_ESS_OF_A_CHAIN = 100
_ESS = 400
_BFMI = 0.3
_STUCK_DRAWS = 50
_STUCK_SHARE = 0.1
# Every healthy run begins with few draws, so a running one is given time.
_EARLY_DRAWS = 100
_EARLY_R_HAT = 1.1
_SETTLED_DRAWS = 1000
_ENOUGH_THINNED = 4000
_OTHER_NAMES = ("draws", "samples", "position")


def holds_draws(name: str, chains: int) -> bool:
    last = name.rpartition("/")[2]
    return last == "posterior" or (last in _OTHER_NAMES and chains > 1)


class _Judged(NamedTuple):
    name: str
    evidence: Evidence
    r_hat: float
    ess: float


def examine(source: Source, warmup: int | None, live: bool, report: Report) -> Job:
    """Adds its findings to ``report``."""
    series = source.rows.stored.series
    warmup = None if source.marked else warmup
    report.findings += filter(None, [_divergences(source, warmup)])
    yield
    wanted = stretches(series)
    draws = Draws.of(source.rows, warmup, wanted)
    yield
    if live and draws.length < _SETTLED_DRAWS:
        report.notes.append(
            f"{series.name}: R-hat and ESS are judged in full from {_SETTLED_DRAWS:,} draws a "
            "chain, or when the run ends."
        )
    if not wanted or draws.length < (_EARLY_DRAWS if live else estimates.FEWEST_DRAWS):
        return
    if sum(leaf.size for leaf in series.leaves if is_real(leaf)) > ELEMENTS:
        report.notes.append(f"{series.name}: only the first {ELEMENTS} elements are judged.")
    judged, moved = [], np.zeros((len(draws.chains), draws.length - 1), bool)
    for stretch in wanted:
        for element, sample in enumerate(draws.read(stretch), stretch.start):
            moved |= sample[:, 1:] != sample[:, :-1]
            r_hat, *ess = estimates.convergence(sample)
            evidence = Evidence(folder=source.folder, leaf=stretch.leaf, element=element)
            name = element_name(series, stretch.leaf, element)
            judged.append(_Judged(name, evidence, r_hat, min(ess)))
            yield
    sparse = draws.thinned and draws.table.row.size < _ENOUGH_THINNED
    if sparse:
        report.notes.append(
            f"{series.name}: its rows are too large to judge R-hat and ESS in full."
        )
    early = sparse or (live and draws.length < _SETTLED_DRAWS)
    cut = "" if source.marked else " If the first draws are warm-up, set the cut under Sampler."
    found = [
        _stuck(series.name, judged[0].evidence, draws, moved),
        _r_hat(series.name, judged, _EARLY_R_HAT if early else _R_HAT, cut),
        None if early else _ess(series.name, judged, len(draws.chains), cut),
        _bfmi(source, warmup),
    ]
    report.findings += filter(None, found)


def _divergences(source: Source, warmup: int | None) -> Finding | None:
    diverging = statistics.divergences(source, warmup)
    if not diverging or not (count := int(np.count_nonzero(diverging.values))):
        return None
    marked = diverging.rows.only(diverging.values != 0)
    first = int(np.argmin(marked.step))
    chain, step = int(marked.chain[first]), int(marked.step[first])
    among = f"{len(diverging.values):,}{' evenly spaced' if diverging.thinned else ''} transitions"
    return Finding(
        kind="divergences",
        title=f"{count:,} divergence{'s' if count > 1 else ''}",
        text=f"{count:,} of {among} of {source.rows.stored.series.name} diverged, the first at "
        f"step {step:,} of chain {chain}.",
        advice="See where they gather in the pair plot. Reparametrise, or raise the target "
        "acceptance rate.",
        evidence=Evidence(folder=source.folder, chain=chain, step=step),
    )


def _stuck(name: str, evidence: Evidence, draws: Draws, moved: Array) -> Finding | None:
    # For each draw, how many before it are the same.
    places = np.arange(1, draws.length)
    still = places - np.maximum.accumulate(places * moved, axis=1)
    at, end = np.unravel_index(np.argmax(still), still.shape)
    if (length := int(still[at, end]) + 1) < max(_STUCK_DRAWS, _STUCK_SHARE * draws.length):
        return None
    step, until = draws.table.step[at, [end + 2 - length, end + 1]].tolist()
    where = {"chain": draws.chains[at], "step": step, "until": until}
    return Finding(
        kind="stuck",
        title="stuck chain",
        text=f"Chain {where['chain']} of {name} did not move from step {step:,} to {until:,}.",
        advice="Every proposal was rejected. Lower the step size, or reparametrise.",
        evidence=evidence.model_copy(update=where),
    )


def _also(failing: list[_Judged]) -> str:
    return f", and {len(failing) - 1:,} more fail" if len(failing) > 1 else ""


def _r_hat(name: str, judged: list[_Judged], limit: float, cut: str) -> Finding | None:
    if not (failing := [each for each in judged if each.r_hat > limit]):
        return None
    worst = max(failing, key=lambda each: each.r_hat)
    shown = f"{worst.r_hat:.3f}" if worst.r_hat < 100 else "over 100"
    return Finding(
        kind="r_hat",
        title=f"R-hat {shown}",
        text=f"R-hat of {worst.name} in {name} is {shown}, above {_R_HAT}{_also(failing)}.",
        advice=f"The chains disagree. Run them longer, or reparametrise.{cut}",
        evidence=worst.evidence,
    )


def _ess(name: str, judged: list[_Judged], chains: int, cut: str) -> Finding | None:
    enough = min(_ESS_OF_A_CHAIN * chains, _ESS)
    if not (failing := [each for each in judged if each.ess < enough]):
        return None
    worst = min(failing, key=lambda each: each.ess)
    ess = math.floor(worst.ess)
    return Finding(
        kind="ess",
        title=f"ESS {ess}",
        text=f"The bulk or tail ESS of {worst.name} in {name} is {ess}, below {enough}"
        f"{_also(failing)}.",
        advice=f"Its estimates are noisy. Draw more, or reparametrise.{cut}",
        evidence=worst.evidence,
    )


def _bfmi(source: Source, warmup: int | None) -> Finding | None:
    # E-BFMI compares consecutive energies, so it means nothing once they are thinned.
    if not (energy := statistics.energies(source, warmup)) or energy.thinned:
        return None
    chains, starts = np.unique(energy.rows.chain, return_index=True)
    each = zip(np.split(energy.values, starts[1:]), chains.tolist(), strict=False)
    found = [(estimates.bfmi(own), chain) for own, chain in each if len(own) >= _EARLY_DRAWS]
    if not (low := [pair for pair in found if pair[0] < _BFMI]):
        return None
    value, chain = min(low)
    return Finding(
        kind="bfmi",
        title=f"E-BFMI {value:.2f}",
        text=f"E-BFMI of chain {chain} of {source.rows.stored.series.name} is {value:.2f}, below "
        f"{_BFMI}.",
        advice="The energy drifts slowly, so the tails are poorly explored. Reparametrise.",
        evidence=Evidence(folder=energy.folder, leaf=energy.leaf, chain=chain),
    )
