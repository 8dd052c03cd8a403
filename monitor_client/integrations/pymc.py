"""Samples a PyMC model with NumPyro's NUTS, monitored.

PyMC has no hook into its JAX samplers. So this takes the steps that ``pm.sample`` takes, with the
same seeds, and puts a monitored ``MCMC`` in the middle.
"""

import numbers
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from monitor_client import notices
from monitor_client.integrations import _samplers, _start
from monitor_client.integrations._monitor import Monitor
from monitor_core import extras, settings
from monitor_core.analysis.current import GROUPS_OF_DATA

with extras.needed("pymc"):
    import pymc as pm
    from numpyro.infer import MCMC, NUTS

    from monitor_client.integrations import _pymc_internals as internals
    from monitor_client.integrations.numpyro import MonitoredMCMC, Presentation


__all__ = ["sample"]

_LOG_LIKELIHOOD = "log_likelihood"
_TUNE = 1000
_MOST_CORES, _FEWEST_CHAINS = 4, 2  # by default
_STATISTICS = {  # with PyMC's names and signs, which for lp are not ArviZ's
    "acceptance_rate": "accept_prob",
    "step_size": "adapt_state.step_size",
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "num_steps",
    "lp": "potential_energy",
}
_OF_OTHER_SAMPLERS = {  # pm.sample takes these, and does nothing with them for NumPyro
    *("blas_cores", "mp_ctx", "progressbar_theme", "compile_kwargs", "backend"),
    *("init", "n_init", "jitter_max_retries", "discard_tuned_samples", "keep_warning_stat"),
}
_ONLY = {
    "nuts_sampler": "numpyro",
    "return_inferencedata": True,
    **dict.fromkeys(("step", "trace", "callback")),
}
_NOT_FOR_THE_KERNEL = {
    "target_accept": 0.8,
    "chain_method": "parallel",
    "jitter": True,
    "keep_untransformed": False,
    "postprocessing_backend": None,
    "postprocessing_vectorize": "vmap",
}


def sample(
    draws: int = 1000,
    *,
    tune: int | None = _TUNE,
    chains: int | None = None,
    cores: int | None = None,
    model: Any = None,
    random_seed: Any = None,
    initvals: Any = None,
    var_names: Iterable[str] | None = None,
    progressbar: bool = True,
    quiet: bool = False,
    idata_kwargs: Mapping[str, Any] | None = None,
    compute_convergence_checks: bool = True,
    every: int = 1,
    name: str | None = None,
    **options: Any,
) -> Any:
    """Does what ``pm.sample(nuts_sampler="numpyro")`` does, and records the fit as it goes.

    With the same ``random_seed`` it returns the same draws, as the same kind of result. It records
    ``posterior`` and ``sample_stats``, and their warm-up, with the model's dims and coords. At the
    end it stores the result's other groups. It raises ``Stopped`` if someone asks the run to stop.

    >>> import pymc as pm
    >>> from monitor_client.integrations.pymc import sample
    >>> with pm.Model(coords={"county": ["Aitkin", "Anoka"]}):
    ...     z = pm.Normal("z", dims="county")
    ...     trace = sample(100, tune=100, chains=1, random_seed=0, quiet=True)
    >>> trace.posterior["z"].sel(county="Anoka").shape
    (1, 100)

    Args:
        draws: The number of draws in each chain.
        tune: The number of warm-up steps in each chain. As in ``pm.sample``, None is the default.
        chains: The number of chains. As in ``pm.sample``, by default ``cores``, and at least 2.
        cores: Only sets that default. By default half the machine's CPUs, and at most 4.
        model: By default, that of the ``with`` block.
        random_seed: As for ``pm.sample``.
        initvals: As for ``pm.sample``.
        var_names: The variables to return and to record. By default, all that are not observed.
        progressbar: Whether NumPyro draws its own bar. If not, the terminal shows ours.
        quiet: Turns off NumPyro's bar, and PyMC's warnings about convergence.
        idata_kwargs: As for ``pm.sample``, such as ``{"log_likelihood": True}``.
        compute_convergence_checks: As for ``pm.sample``.
        every: Records every nth draw. The result has them all, and so have the statistics.
        name: Goes before the names of the series and bars, as in ``name/posterior``.
        **options: ``target_accept``, ``chain_method``, ``jitter``, and ``nuts={...}`` or
            ``nuts_sampler_kwargs={...}`` for NumPyro's ``NUTS``. What ``pm.sample`` ignores for
            NumPyro, such as ``init``, is ignored here too.
    """
    monitoring = Monitor.of(every, name, call="sample")
    tune = _TUNE if tune is None else tune
    if chains is None:
        cores = min(_MOST_CORES, internals.cpu_count()) if cores is None else cores
        _check_counts(cores=(cores, 0))
        chains = max(_FEWEST_CHAINS, cores)
    _check_counts(draws=(draws, 1), tune=(tune, 0), chains=(chains, 1))
    chosen, for_kernel = _split_options(options)
    model = _checked_model(pm.modelcontext(model))
    variables = _variables(model, var_names, chosen["keep_untransformed"])
    jaxified = internals.JaxModel(model, variables)
    seed = internals.seed(random_seed, chains)
    try:
        starts = jaxified.starts(chains, initvals, seed, chosen["jitter"])
    except pm.exceptions.SamplingError:
        _start.report(monitoring, partial(jaxified.fault, initvals, seed))
        raise
    mcmc = MCMC(
        NUTS(
            potential_fn=jaxified.potential,
            target_accept_prob=chosen["target_accept"],
            **for_kernel,
        ),
        num_warmup=tune,
        num_samples=draws,
        num_chains=chains,
        chain_method=chosen["chain_method"],
        progress_bar=bool(progressbar) and not quiet,
    )

    rest = dict(idata_kwargs or {})
    coords, dims = jaxified.coords_and_dims()
    coords, dims = coords | rest.pop("coords", {}), dims | rest.pop("dims", {})
    if not settings.disabled():
        MonitoredMCMC.adopt(mcmc, monitoring, None, extends=False)
        own = {variable: dims[variable] for variable in variables if variable in dims}
        free, facts = tuple(each.name for each in model.value_vars), jaxified.facts()
        mcmc._monitoring_presentation = Presentation(jaxified.draw, own, coords, free, facts)

    key, begun = jax.random.PRNGKey(seed), time.monotonic()
    keys = jax.random.split(key, chains) if chains > 1 else key
    mcmc.run(keys, init_params=starts, extra_fields=tuple(_STATISTICS.values()))
    statistics = _statistics(mcmc)
    attrs = {"sampling_time": time.monotonic() - begun, "tuning_steps": tune}

    points = mcmc.get_samples(group_by_chain=True)
    how = chosen["postprocessing_backend"], chosen["postprocessing_vectorize"] or "vmap"
    groups = {"posterior": jaxified.posterior(points, *how), "sample_stats": statistics}
    if rest.pop(_LOG_LIKELIHOOD, False):
        groups[_LOG_LIKELIHOOD] = jaxified.log_likelihood(points, *how)
    groups |= jaxified.data()
    if not settings.disabled():
        for group in (_LOG_LIKELIHOOD, *GROUPS_OF_DATA):
            _store(monitoring, group, groups.get(group), dims, coords)
    trace = internals.to_arviz(groups, attrs, coords=coords, dims=dims, **rest)
    if compute_convergence_checks and not quiet:
        internals.warn_unless_converged(trace, model)
    return trace


def _store(monitor: Monitor, group: str, arrays: Any, dims: Any, coords: Any) -> None:
    """A log likelihood has a row for each recorded draw, and the data have a single one."""
    arrays = {name: np.asarray(values) for name, values in (arrays or {}).items()}
    if not (arrays := {name: x for name, x in arrays.items() if x.dtype.kind in "biufc"}):
        return
    try:
        if group == _LOG_LIKELIHOOD:
            chains, draws = next(iter(arrays.values())).shape[:2]
            chain = _samplers.across_hosts(np.arange(chains), chains)
            for step in range(0, draws, monitor.every):
                monitor.record(group, {k: x[:, step] for k, x in arrays.items()}, step, chain=chain)
        else:
            monitor.record(group, arrays, 0)
        monitor.label(group, {name: dims[name] for name in arrays if name in dims}, coords)
    except ValueError as error:  # it is past a limit, which must not cost the user the fit
        notices.warn(f"{group} is returned, but not stored: {error}")


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for us, and those for NUTS. PyMC 5 and 6 take them in different places."""
    nested = {
        **(options.pop("nuts_sampler_kwargs", None) or {}),
        **(options.pop("nuts", None) or {}),
    }
    for option, value in options.items():
        if option in _ONLY and value != _ONLY[option]:
            raise ValueError(
                f"sample(): {option} is {value!r}, but only NumPyro's NUTS can be monitored, and "
                f"it needs {option}={_ONLY[option]!r}. Leave it out, or call pm.sample."
            )
        if option not in {*_ONLY, *_OF_OTHER_SAMPLERS, *_NOT_FOR_THE_KERNEL}:
            raise TypeError(
                f"sample() has no argument {option!r}. If it is for NumPyro's NUTS, pass "
                f"nuts={{{option!r}: ...}}."
            )
    chosen = {
        option: nested.pop(option, options.get(option, default))
        for option, default in _NOT_FOR_THE_KERNEL.items()
    }
    if not 0 < chosen["target_accept"] < 1:
        raise ValueError(
            f"sample(): target_accept is {chosen['target_accept']!r}. Pass a probability between 0 "
            "and 1, such as 0.9."
        )
    return chosen, {**(nested.pop("nuts_kwargs", None) or {}), **nested}


def _check_counts(**given: tuple[object, int]) -> None:
    for argument, (count, least) in given.items():
        if not isinstance(count, numbers.Integral) or int(count) < least:
            raise ValueError(
                f"sample(): {argument} is {count!r}. Pass an integer of at least {least}, or "
                "leave it out."
            )


def _checked_model(model: Any) -> Any:
    if not model.free_RVs:
        raise ValueError("sample(): the model has no free variables. Give it a prior to sample.")
    if discrete := [each.name for each in model.discrete_value_vars]:
        raise ValueError(
            f"sample(): {discrete[0]!r} is discrete, and NUTS needs every free variable to be "
            "continuous. Marginalise it, or call pm.sample."
        )
    return model


def _variables(model: Any, names: Iterable[str] | None, untransformed: bool) -> dict[str, Any]:
    every = model.unobserved_value_vars
    if names is not None:
        wanted = {names} if isinstance(names, str) else set(names)
        every = [each for each in every if each.name in wanted]
    if not (
        found := {each.name: each for each in internals.default_variables(every, untransformed)}
    ):
        known = [
            each.name for each in internals.default_variables(model.unobserved_value_vars, False)
        ]
        raise ValueError(f"sample(): var_names is {names!r}. Choose from {known}.")
    return found


def _statistics(mcmc: Any) -> dict[str, Any]:
    fields = mcmc.get_extra_fields(group_by_chain=True)
    found = {name: np.array(fields[field]) for name, field in _STATISTICS.items()}
    return found | {"tree_depth": np.log2(found["n_steps"]).astype(int) + 1}
