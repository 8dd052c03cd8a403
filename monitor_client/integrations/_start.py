"""Says why a sampler found no valid start: the site whose density is not finite, and the line.

The library's own error goes on to the user whatever happens here. The log densities of all sites
are kept as a series, and the cause becomes a ``non_finite`` finding, as one of ``trace_nans`` does.
"""

import linecache
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from monitor_client.integrations._monitor import Monitor
from monitor_client.lifecycle import active
from monitor_client.nans import explanation
from monitor_client.nans import replay as replaying
from monitor_client.tracing import calls, jax_internals, sources
from monitor_core import masking, settings
from monitor_core.interrupts import suppress
from monitor_core.protocol.records import INVALID_START, Cause

_SUPPORT = (
    "Check that the data lie in the distribution's support, and that what the model computes is "
    "valid for every value that the priors allow."
)


class Fault(NamedTuple):
    """What a library that has a graph of its own has found in it."""

    densities: Mapping[str, float]
    site: str
    operation: str | None
    """The first that gave a value that is not finite, if one did before the density itself."""
    frames: list[tuple[str, int]]


def report(monitor: Monitor, find: Callable[[], Fault | None]) -> None:
    with suppress(Exception), np.errstate(all="ignore"):
        if settings.disabled() or not (fault := find()):
            return
        text = f"It began with {fault.operation}." if fault.operation else ""
        cause = _cause(monitor).model_copy(update={"text": text})
        if own := [each for each in fault.frames if not each[0].startswith(sources.installed())]:
            file, line = own[0]
            code = masking.text(linecache.getline(file, line).strip())
            cause = cause.model_copy(update={"file": file, "line": line, "code": code})
        _send(monitor, fault.densities, fault.site, cause)


def replay(
    monitor: Monitor, densities: Callable[[Any], Mapping[str, Any]], start: Mapping[str, Any]
) -> None:
    """For a model in JAX. ``densities`` gives the log density of each site, at such a ``start``."""
    if not monitor.stoppable or calls.is_traced(start):
        return
    real = {k: x for k, x in start.items() if jnp.issubdtype(jnp.result_type(x), jnp.floating)}

    def outputs(real: Mapping[str, Any]) -> tuple[Any, Any]:
        def total(real: Mapping[str, Any]) -> tuple[Any, Any]:
            found = OrderedDict(densities({**start, **real}))
            return sum(found.values()), found

        gradients, found = jax.grad(total, has_aux=True)(real)
        return found, gradients

    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        code, shapes = jax.make_jaxpr(outputs, return_shape=True)(real)
        given = jax.tree.leaves(real)
        values = jaxpr_as_fun(code)(*given)
        at = next(at for at, value in enumerate(values) if not np.isfinite(value).all())
        site = [*shapes[0], *shapes[1]][at]
        inputs, cause = [*jax_internals.constants(code), *given], _cause(monitor)
        if trail := replaying.follow(code, inputs, {at: []}, Event()):
            names = [None] * (len(inputs) - len(given)) + sorted(real)
            cause = explanation.explain(cause, trail, names, "")
            text = cause.text.replace(f" {cause.when}", "").partition(" It reached")[0]
            # Otherwise it is a distribution's own infinity, for a value outside its support.
            cause = cause.model_copy(update={"text": text * (trail.began_in == "operation")})
        _send(monitor, dict(zip(shapes[0], map(float, values), strict=False)), site, cause)


def _cause(monitor: Monitor) -> Cause:
    return Cause(series=monitor.prefix + INVALID_START, chain=0, step=0, time=time.time())


def _send(monitor: Monitor, densities: Mapping[str, float], site: str, cause: Cause) -> None:
    what, advice = f"the gradient for {site} is not finite", cause.advice
    if not np.isfinite(density := densities[site]):
        what, advice = (
            f"the log density of {site} is {str(density).replace('nan', 'NaN')}",
            _SUPPORT,
        )
    text = f"No valid start was found: {what}. {cause.text}".rstrip()
    monitor.record(INVALID_START, densities, 0)
    if recorder := active.current():
        told = {"text": text, "advice": advice, "leaf": site, "element": None}
        recorder.report(Cause.model_validate(dict(cause) | told))
