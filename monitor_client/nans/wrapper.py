"""``trace_nans``, which tests a step's outputs at each call.

Under a transformation, the step is traced once to a jaxpr, which is both run and kept for the
replay. Called from Python it runs as it stands, and is traced only once it has failed.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from monitor_client.lifecycle import active
from monitor_client.nans import capture
from monitor_client.nans.capture import Quota
from monitor_client.nans.invocation import Invocation, Staged
from monitor_client.tracing import arguments, changes, finiteness, jax_internals, staging
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.jax_internals import Values
from monitor_client.tracing.jit_options import parameter_names
from monitor_core import interrupts, settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def trace_nans(
    fn: Callable[_Arguments, _Result], name: str = "nan"
) -> Callable[_Arguments, _Result]:
    """Wraps a step, to find the line at fault if one of its results turns NaN or infinite.

    The results are unchanged. The arguments of the first such call are kept as the series
    ``<name>/inputs``. That call is replayed on another thread while the loop goes on, which gives
    a ``non_finite`` finding with a file and a line.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> @mc.trace_nans
    ... def step(x, i):
    ...     return jnp.log(x), None
    >>> with mc.run() as run:
    ...     x, _ = jax.lax.scan(step, 5.0, jnp.arange(10))
    >>> [(each.kind, each.step) for each in mc.findings(run.url)]
    [('non_finite', 3)]

    Args:
        fn: One whole step, with its gradient and its update.
        name: Tells it from other steps in the run.
    """
    if not callable(fn):
        raise TypeError(
            f"trace_nans() takes a function, not {type(fn).__name__}. "
            "Write trace_nans(step)(x), not trace_nans(step(x))."
        )
    series = arguments.name("trace_nans", f"{arguments.name('trace_nans', name)}/inputs")
    step, names = _Step(Quota.of(series, fn)), parameter_names(fn)

    @functools.wraps(fn, updated=())
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if settings.disabled():
            return fn(*args, **kwargs)
        active.prepare()
        run = step.traced if jax_internals.is_tracing() else step.eager
        return run(Invocation(fn, names, args, kwargs), lambda: fn(*args, **kwargs))  # type: ignore[no-any-return]

    changes.explained(call)
    return call


class _Step:
    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._donated: dict[Any, list[int]] = {}
        """For each tree of arguments, the places of the leaves that the step donates."""
        self._passed: dict[Any, list[list[int]]] = {}
        """For each such tree and each output, the places of the leaves that it may only pass on."""

    def traced(self, call: Invocation, run: Callable[[], Any]) -> Any:
        try:
            staged = call.stage(is_tracer)
        except staging.NEEDS_VALUES:  # as an eager grad allows
            staged = None
        if staged is None:
            result = run()
            outputs = _tested([result, call.changed_state()])
            self._capture(call, None, jnp.ravel(finiteness.any_fails(outputs)), outputs)
            return result
        given = [call.leaves[at] for at in staged.arguments]
        outputs = list(jaxpr_as_fun(staged.code)(*given))
        if staged.tested:
            inputs = [*jax_internals.constants(staged.code), *given]
            passed = [[inputs[at] for at in own] for own in staged.tested.values()]
            own = [outputs[at] for at in staged.tested]
            with jax.transfer_guard("allow"):
                self._capture(call, staged, _newly_non_finite(own, passed), own)
        return staged.finish(outputs)

    def eager(self, call: Invocation, run: Callable[[], Any]) -> Any:
        number = self._quota.count_call()
        if not self._quota.is_open(0):
            return run()
        originals = list(call.leaves)
        arrays = [at for at, leaf in enumerate(originals) if isinstance(leaf, jax.Array)]
        if capture.excess(originals):  # the others are not kept, so they need no copy
            arrays = [at for at in arrays if capture.is_tiny(originals[at])]
        # Nothing says what a function donates, until it has done so once.
        spared = self._donated.get(call.tree, arrays)
        with jax.transfer_guard("allow"):
            copies = jax.device_put([originals[at] for at in spared], may_alias=False)
        result = run()
        gone = [at for at in arrays if originals[at].is_deleted()]
        self._donated[call.tree] = gone
        for at, copy in zip(spared, copies, strict=True):
            call.leaves[at] = copy
        if set(gone) <= set(spared):
            with jax.transfer_guard("allow"):
                self._examine(call, _tested([result, call.changed_state()]), number)
        return result

    def _examine(self, call: Invocation, outputs: Values, number: int) -> None:
        """Waits for the outputs of a call from Python."""
        on_host = [each for each in outputs if not isinstance(each, jax.Array)]
        outputs = [each for each in outputs if isinstance(each, jax.Array)]
        if all(np.isfinite(each).all() for each in on_host):
            known = self._passed.get(call.tree, [])
            known = known if len(known) == len(outputs) else [[]] * len(outputs)
            if not np.any(_newly_non_finite(outputs, _passed_on(call, outputs, known))):
                return
        staged = _stage_if_possible(call)
        if staged is None or not staged.tested:
            self._capture(call, None, np.ones(1, bool), [*outputs, *on_host], number)
            return
        flags = np.ones(len(staged.tested), bool)
        if len(flags) == len(outputs) and not on_host:
            first = len(jax_internals.constants(staged.code))
            passed = self._passed[call.tree] = [
                [staged.arguments[at - first] for at in own if at >= first]
                for own in staged.tested.values()
            ]
            flags = _newly_non_finite(outputs, _passed_on(call, outputs, passed))
        self._capture(call, staged, flags, outputs, number)

    def _capture(
        self,
        call: Invocation,
        staged: Staged | None,
        flags: Any,
        outputs: Values,
        number: int | None = None,
    ) -> None:
        if staged and len(outputs) == len(staged.tested):  # a best_loss is of an earlier step
            outputs = [x for x, old in zip(outputs, staged.tested.values(), strict=True) if not old]
        handler, values = capture.prepare(self._quota, call, staged, flags, outputs, number)
        capture.send_if_failed(handler, jnp.any(flags), values)


def _passed_on(call: Invocation, outputs: Values, places: list[list[int]]) -> list[Values]:
    """The leaves at each output's ``places``. One that was donated and not kept is not blamed."""
    gone = {at for at, x in enumerate(call.leaves) if isinstance(x, jax.Array) and x.is_deleted()}
    return [
        [output if at in gone else call.leaves[at] for at in own]
        for output, own in zip(outputs, places, strict=True)
    ]


@jax.jit
def _newly_non_finite(outputs: Values, passed: list[Values]) -> Any:
    """For each output, whether it has a NaN or an infinity that it has not just passed on."""
    flags = []
    for output, inputs in zip(outputs, passed, strict=True):
        for old in inputs:
            output = jnp.where((output == old) | (jnp.isnan(output) & jnp.isnan(old)), 0, output)
        flags.append(finiteness.result_fails(output))
    return jnp.stack(flags) if flags else jnp.zeros(0, bool)


def _stage_if_possible(call: Invocation) -> Staged | None:
    """NumPy's arrays go in as arguments, which have names, unless the step cannot bear that."""
    with interrupts.suppress(Exception):
        return call.stage(lambda leaf: isinstance(leaf, jax.Array | np.ndarray))
    with interrupts.suppress(Exception):
        return call.stage(lambda leaf: isinstance(leaf, jax.Array))
    return None


def _tested(tree: Any) -> Values:
    return [leaf for leaf in jax.tree.leaves(tree) if finiteness.can_fail(leaf)]
