"""All that we rely on in PyMC, and that it does not promise: the steps inside ``pm.sample``."""

from collections.abc import Sequence
from typing import Any

import arviz
import numpy as np
import numpyro
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.model_graph import ModelGraph
from pymc.sampling.parallel import _cpu_count
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import _get_seeds_per_chain, get_default_varnames, get_random_generator
from pytensor.graph.basic import Constant

from monitor_client.integrations._start import Fault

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

    def facts(self) -> dict[str, Any]:
        """The variables that are only computed, and the others that each prior depends on."""
        graph, free = ModelGraph(self._model), {each.name: each for each in self._model.free_RVs}

        def above(name: str) -> set[str]:
            direct = graph.get_parent_names(self._model[name])
            return set().union(*({each} if each in free else above(each) for each in direct))

        derived = {each.name for each in self._model.deterministics}
        parents = {name: tuple(sorted(own)) for name in free if (own := above(name))}
        return {"derived": tuple(sorted(derived)), "parents": parents}

    def fault(self, initvals: Any, seed: Any) -> Fault | None:
        """Evaluates the graph at a start, from the first variable whose density is not finite."""
        model, mode = self._model, "FAST_COMPILE"
        first = initvals[0] if isinstance(initvals, Sequence) else initvals
        (start,) = make_initial_point_fns_per_chain(
            model=model, overrides=first, jitter_rvs=set(), chains=1
        )
        point = start(seed)
        densities = {name: float(x) for name, x in model.point_logps(point, mode=mode).items()}
        if not (site := next((k for k, x in densities.items() if not np.isfinite(x)), None)):
            return None
        steps = _steps_to(model[site], {*model.basic_RVs})
        options = {"inputs": model.value_vars, "on_unused_input": "ignore", "mode": mode}
        values = model.compile_fn(model.replace_rvs_by_values(steps), **options)(point)
        bad = (step for step, x in zip(steps, values, strict=True) if not np.isfinite(x).all())
        if (origin := next(bad, None)) is None:
            return Fault(densities, site, None, _frames(model[site]))
        operation = str(origin.owner.op).lower() if origin.owner else "a constant"
        return Fault(densities, site, operation, [*_frames(origin), *_frames(model[site])])

    def _by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, values, strict=True))


def _steps_to(variable: Any, known: set[Any]) -> list[Any]:
    """The real arrays that it is computed from since those ``known``, each after its inputs."""
    found = []
    for each in variable.owner.inputs if variable.owner else ():
        if each not in known:
            known.add(each)
            is_real = str(getattr(each, "dtype", "")).startswith("float")
            is_a_bound = isinstance(each, Constant) and is_real and not np.isnan(each.data).any()
            found += _steps_to(each, known) + [each] * (is_real and not is_a_bound)
    return found


def _frames(variable: Any) -> list[tuple[str, int]]:
    """The files and lines at which it was made, the innermost first."""
    stacks = getattr(variable.tag, "trace", ())
    return [(file, line) for stack in stacks for file, line, *_ in reversed(stack)]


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
