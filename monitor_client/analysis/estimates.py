"""Computes R-hat and ESS with arviz-stats. The thresholds are those of Vehtari et al. (2021).

Draws have the axes chain and draw.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from monitor_client.protocol.records import Array

FEWEST_DRAWS = 4
HIGHEST_R_HAT = 1.01
_ESS_OF_A_CHAIN = 100
_ESS = 400
_TAILS = (0.05, 0.95)


@functools.cache
def arviz() -> Any:
    """Imported late, since it takes over a second."""
    from arviz_stats.base.array import array_stats

    return array_stats


def enough_ess(chains: int) -> int:
    return min(_ESS_OF_A_CHAIN * chains, _ESS)


class Convergence(NamedTuple):
    r_hat: float
    ess_bulk: float
    ess_tail: float


def can_be_judged(draws: Array) -> bool:
    """A constant has no R-hat, and ArviZ would log a warning for each of the other cases."""
    return draws.shape[1] >= FEWEST_DRAWS and bool(0 < np.ptp(draws) < math.inf)


def convergence(draws: Array) -> Convergence:
    if not can_be_judged(draws):
        return Convergence(math.nan, math.nan, math.nan)
    return Convergence(
        float(arviz().rhat(draws)) if len(draws) > 1 else math.nan,
        float(arviz().ess(draws, method="bulk")),
        float(arviz().ess(draws, method="tail", prob=_TAILS)),
    )


def mcse(draws: Array) -> float:
    return float(arviz().mcse(draws, method="mean")) if can_be_judged(draws) else math.nan


def bfmi(energies: Array) -> float:
    """Of one chain."""
    chain = energies.astype(float)[np.newaxis]
    return float(arviz().bfmi(chain)[0]) if can_be_judged(chain) else math.nan
