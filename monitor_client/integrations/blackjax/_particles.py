"""This module records a step of SMC or SVGD, whose state is a population of particles."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from monitor_client import notices
from monitor_client.integrations import _samplers
from monitor_client.integrations._monitor import Monitor
from monitor_core.analysis.statistics import FULL_TEMPERATURE, PARTICLES_ESS, SMC, TEMPERATURE
from monitor_core.protocol.records import Array

_SVGD = "particles"
_EVIDENCE, _INCREMENT = "log_evidence", "log_evidence_increment"


class EvidenceSum:
    """Adds up the increments of the evidence on the host, since no state has room for their sum."""

    def __init__(self) -> None:
        self._sums: dict[int, dict[float, float]] = {}
        """For each chain, by the temperature. A loop may go back to an earlier state."""
        self._warn = notices.Once()

    def __call__(self, chains: Array, leaves: dict[str, Array]) -> None:
        """A row arrives with the temperature before its step in the place of the evidence."""
        for row, chain in enumerate(chains.tolist()):
            before, after = float(leaves[_EVIDENCE][row]), float(leaves[TEMPERATURE][row])
            if before == 0:
                self._sums[chain] = {before: 0.0}
            sums = self._sums.setdefault(chain, {})
            if before not in sums:
                self._warn(
                    "unknown",
                    f"SMC goes on from a state whose earlier steps this monitor has not seen, so "
                    f"{_EVIDENCE} is NaN. To get it, add up {_INCREMENT} over all the steps.",
                )
            sums[after] = sums.get(before, math.nan) + float(leaves[_INCREMENT][row])
            leaves[_EVIDENCE][row] = sums[after]


def series(state: Any) -> tuple[str, ...]:
    """Those that an algorithm with this state records. None, unless it has particles."""
    state = _unwrapped(state)
    if _is_svgd(state):
        return (_SVGD,)
    has_weights = "weights" in _fields(state) and "particles" in _fields(state)
    return (SMC, *_samplers.series(warmup=False)) if has_weights or _is_persistent(state) else ()


def record(
    monitor: Monitor, chain: Any, before: Any, state: Any, info: Any, evidence: EvidenceSum
) -> None:
    before, state = _unwrapped(before), _unwrapped(state)
    if _is_svgd(state):
        return monitor.record(_SVGD, state.particles, every=monitor.every, chain=chain)
    # Persistent sampling weighs the particles of all its steps, and draws the latest from them.
    weights = state.persistent_weights if _is_persistent(state) else state.weights
    moves = getattr(getattr(info, "update_info", None), "acceptance_rate", None)
    found = {
        TEMPERATURE: _temperature(state),
        PARTICLES_ESS: jnp.sum(weights) ** 2 / jnp.sum(weights**2),
        _EVIDENCE: state.log_Z if _is_persistent(state) else None,
        _INCREMENT: getattr(info, "log_likelihood_increment", None),
        "acceptance_rate": None if moves is None else jnp.mean(moves),
        "data_share": jnp.mean(state.data_mask) if "data_mask" in _fields(state) else None,
    }
    summing = monitor
    if found[_INCREMENT] is not None and _temperature(before) is not None:
        found[_EVIDENCE], summing = _temperature(before), monitor.completed_by(evidence)
    row = {name: jnp.asarray(x, weights.dtype) for name, x in found.items() if x is not None}
    summing.record(SMC, row, chain=chain)
    last = monitor.every == 1 or row.get(TEMPERATURE, 1) >= FULL_TEMPERATURE
    own = None if _is_persistent(state) else weights
    return _samplers.record_particles(monitor, state.particles, own, when=last, chain=chain)


def _unwrapped(state: Any) -> Any:
    """The algorithms that tune their inner kernel keep another's state inside their own."""
    return getattr(state, "sampler_state", state)


def _fields(state: Any) -> tuple[str, ...]:
    """Some states have properties too, which take work."""
    return getattr(state, "_fields", ())


def _is_svgd(state: Any) -> bool:
    return "kernel_parameters" in _fields(state)


def _is_persistent(state: Any) -> bool:
    return "persistent_particles" in _fields(state)


def _temperature(state: Any) -> jax.Array | None:
    """Older versions of BlackJAX call it lmbda."""
    return getattr(state, "tempering_param", getattr(state, "lmbda", None))
