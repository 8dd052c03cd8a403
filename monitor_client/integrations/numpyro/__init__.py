"""This package monitors NumPyro's MCMC and SVI."""

from collections.abc import Iterable
from typing import TypeVar

from monitor_client.integrations import _arguments
from monitor_client.integrations._monitor import Monitor
from monitor_core import extras, settings

with extras.needed("numpyro"):
    from numpyro.infer import MCMC, SVI

from monitor_client.integrations.numpyro import _mcmc, _svi
from monitor_client.integrations.numpyro._monitored import Monitored

__all__ = ["monitor"]

_Inference = TypeVar("_Inference")


def monitor(
    mcmc_or_svi: _Inference,
    *,
    every: int = 1,
    sites: Iterable[str] | None = None,
    name: str | None = None,
    extend: bool = False,
) -> _Inference:
    """Makes an ``MCMC`` or an ``SVI`` record its fits, and returns it. Its results are unchanged.

    An ``MCMC`` records ``posterior`` and ``sample_stats``, and ``warmup_posterior`` and
    ``warmup_sample_stats``. An ``SVI`` records ``loss`` and ``params``. Axes are named
    after the model's plates. ``run`` raises ``Stopped`` if someone asks the run to stop.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from monitor_client.integrations.numpyro import monitor
    >>> kernel = numpyro.infer.SA(lambda: numpyro.sample("x", dist.Normal()))
    >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=10, num_samples=10, progress_bar=False)
    >>> monitor(mcmc).run(jax.random.key(0))

    Args:
        every: Keeps every nth draw, or every nth step's parameters. Statistics and losses are
            all kept.
        sites: The sites or parameters to record. By default all, deterministic sites included.
        name: Goes before the names of the series and bars, as in ``name/posterior``.
        extend: Makes a ``run`` that goes on from ``post_warmup_state`` add its draws to the latest
            fit, also in a new process with ``run(resume=...)``. Otherwise each ``run`` is a fresh
            fit, which takes the place of the last.
    """
    monitoring = Monitor.of(every, name)
    chosen = None if sites is None else _arguments.strings("sites", sites)
    kind: type[Monitored]
    if isinstance(mcmc_or_svi, MCMC):
        kind = _mcmc.MonitoredMCMC
    elif isinstance(mcmc_or_svi, SVI):
        kind = _svi.MonitoredSVI
    else:
        raise TypeError(
            f"monitor() takes NumPyro's MCMC or SVI, not {type(mcmc_or_svi).__name__}. "
            "Write monitor(MCMC(kernel, ...)), and call run on what it returns."
        )
    if not isinstance(extend, bool):
        raise TypeError(f"monitor(): extend is {extend!r}, but must be True or False.")
    if extend and kind is _svi.MonitoredSVI:
        raise TypeError(
            "monitor(): extend is for an MCMC. Leave it out: an SVI that is run with init_state "
            "goes on from its last step by itself."
        )
    if not settings.disabled():
        kind.adopt(mcmc_or_svi, monitoring, chosen, extend)
    return mcmc_or_svi
