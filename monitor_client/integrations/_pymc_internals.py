"""All that we rely on in PyMC, and that it does not promise: the steps inside ``pm.sample``."""

from collections.abc import Sequence
from typing import Any

import arviz
import numpyro
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.sampling.parallel import _cpu_count
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import _get_seeds_per_chain, get_default_varnames, get_random_generator

_IS_PYMC_5 = pm.__version__.startswith("5.")

cpu_count = _cpu_count
default_variables = get_default_varnames


class JaxModel:
    """A model as JAX functions. A *point* has the values of its free variables, unconstrained."""

    def __init__(self, model: Any, variables: dict[str, Any]) -> None:
        # Only now, as in pm.sample: importing it turns on 64 bits, and asks for more CPU devices.
        from pymc.sampling import jax as backend

        self._backend, self._model, self._names = backend, model, list(variables)
        self.potential = backend.get_jaxified_logp(model, negative_logp=False)
        self._graph = backend.get_jaxified_graph(model.value_vars, list(variables.values()))

    def starts(self, chains: int, initvals: Any, seed: Any, jitter: bool) -> Any:
        return self._backend._get_batched_jittered_initial_points(
            self._model, chains, initvals, seed, logp_fn=self.potential, jitter=jitter
        )

    def draw(self, point: Sequence[Any]) -> dict[str, Any]:
        return self._by_name(self._graph(*point))

    def posterior(self, points: Any, backend: str | None, vectorize: str) -> dict[str, Any]:
        values = self._backend._postprocess_samples(self._graph, points, backend, vectorize)
        return self._by_name(values)

    def log_likelihood(self, points: Any, backend: str | None, vectorize: str) -> Any:
        return self._backend._get_log_likelihood(self._model, points, backend, vectorize)

    def coords_and_dims(self) -> Any:
        return coords_and_dims_for_inferencedata(self._model)

    def data(self) -> dict[str, Any]:
        model = self._model
        return {"observed_data": find_observations(model), "constant_data": find_constants(model)}

    def _by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, values, strict=True))


def seed(given: Any, chains: int) -> Any:
    """Each step uses up some of a ``Generator``, so all must be as in ``pm.sample``."""
    spawned = get_random_generator(given).spawn(chains)
    return _get_seeds_per_chain(given if _IS_PYMC_5 else int(spawned[0].integers(2**30)), 1)[0]


def warn_unless_converged(trace: Any, model: Any) -> None:
    log_warnings(run_convergence_checks(trace, model))


def to_arviz(groups: dict[str, Any], attrs: dict[str, Any], **options: Any) -> Any:
    """ArviZ's own type, which is InferenceData for PyMC 5 and a DataTree for PyMC 6."""
    if _IS_PYMC_5:
        attrs = arviz.data.base.make_attrs(attrs, library=numpyro)
        return arviz.from_dict(**groups, **{"attrs": attrs, "posterior_attrs": attrs, **options})
    from arviz_base import from_dict, make_attrs

    every = {"posterior": make_attrs(attrs, inference_library=numpyro), **options.pop("attrs", {})}
    present = {group: data for group, data in groups.items() if data is not None}
    return from_dict(present, sample_dims=["chain", "draw"], attrs=every, **options)
