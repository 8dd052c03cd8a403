"""Monitors an Optax optimiser, by wrapping it in another."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import notices
from monitor_client.integrations._monitor import Monitor, aside, checked_names
from monitor_client.tracing import emit, finiteness, staging, summaries
from monitor_client.tracing.calls import is_traced
from monitor_core import extras, settings
from monitor_core.protocol.limits import MIB

with extras.needed("optax"):
    import optax

__all__ = ["MonitoredState", "monitor"]

_SERIES = ("params", "grads", "updates")
_LARGE_BYTES = MIB
"""A tree of more is summarised by default."""
_MOST_FAILURES = 8


class _Fields(NamedTuple):
    # Not "count", which would make optax.tree.get(state, "count") ambiguous.
    monitored_steps: jax.Array
    inner_state: Any


class MonitoredState(_Fields):
    """The state of a monitored optimiser: a count of updates, and the wrapped optimiser's state.

    It also offers the fields and items of that state, as in ``state[0].mu``, and ``_replace`` takes
    those fields. Make one yourself to go on from a checkpoint that was saved without ``monitor``:

    >>> import jax.numpy as jnp, optax
    >>> from monitor_client.integrations.optax import MonitoredState
    >>> restored = optax.adam(0.1).init(jnp.ones(3))
    >>> state = MonitoredState(jnp.int32(500), restored)

    Args:
        monitored_steps: How many updates there have been.
        inner_state: The wrapped optimiser's state.
    """

    __slots__ = ()

    # A tuple has methods of these names, so __getattr__ would never be asked for them.
    count: Any = property(lambda self: self.inner_state.count)
    index: Any = property(lambda self: self.inner_state.index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner_state, name)

    def __getitem__(self, key: Any) -> Any:
        return self.inner_state[key]

    def _replace(self, **fields: Any) -> "MonitoredState":
        steps = fields.pop("monitored_steps", self.monitored_steps)
        inner = fields.pop("inner_state", self.inner_state)
        return MonitoredState(steps, inner._replace(**fields) if fields else inner)


class _Monitored(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """It also offers all else that the wrapped optimiser has, such as ``has_updated``."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # Kept on the function, since a copy of this tuple keeps nothing but its two functions.
        found = getattr(getattr(self.update, "optimizer", None), name)
        # That of MultiSteps would not be monitored.
        return (lambda: self) if name == "gradient_transformation" else found


def monitor(
    optimizer: Any,
    *,
    every: int = 100,
    record: Iterable[str] = _SERIES,
    reduce: bool | None = None,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An optimiser like ``optimizer``, which records every nth update. Wrap it outermost.

    The first step whose gradients or updates are not finite is recorded too.

    >>> import jax.numpy as jnp, optax
    >>> from monitor_client.integrations.optax import monitor
    >>> optimizer, params = monitor(optax.adam(0.1), every=10), {"w": jnp.ones(3)}
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)

    Args:
        every: Keeps the steps that are multiples of this. They count the calls of ``update``.
        record: The series: ``params``, from before the update, ``grads`` and ``updates``.
        reduce: Keeps only each leaf's ``norm``, its count of ``nonfinite`` values, the ``min`` and
            ``max`` of the others, and their ``histogram`` in 64 equal bins between those two.
            By default it does so for a model of over 1 MiB, or one that is spread over devices.
        name: Goes before the names of the series, as in ``name/params``.
    """
    monitoring, wanted = Monitor.of(every, name), checked_names("record", record)
    if unknown := [series for series in wanted if series not in _SERIES]:
        raise ValueError(f"monitor(): record has {unknown[0]!r}. Choose from {_SERIES}.")
    if not (reduce is None or isinstance(reduce, bool | np.bool_)):
        raise TypeError(f"monitor(): reduce is {reduce!r}, but must be True, False or None.")
    if not all(callable(getattr(optimizer, part, None)) for part in ("init", "update")):
        raise TypeError(
            f"monitor() takes an optimiser, with init and update, not {type(optimizer).__name__}. "
            "Write monitor(optax.adam(1e-3))."
        )
    takes_extras = isinstance(optimizer, optax.MultiSteps)  # though its type does not say so
    inner = optimizer if takes_extras else optax.with_extra_args_support(optimizer)
    first_failures, warn = _FirstFailures(), notices.Once()
    is_wanted = lambda chain, step: first_failures(chain, step) or step % monitoring.every == 0

    def init(params: Any) -> MonitoredState:
        return MonitoredState(jnp.zeros((), np.int32), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, MonitoredState):
            raise TypeError(
                f"This optimiser is monitored, and its state is a {type(state).__name__} that was "
                "made without monitor(). Wrap it: MonitoredState(jnp.int32(steps_so_far), state), "
                "from monitor_client.integrations.optax."
            )
        grads = updates  # Optax's name for them, which callers may use
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        step = state.monitored_steps
        if settings.disabled():  # the state keeps its form, so that checkpoints still load
            return updates, MonitoredState(step, inner_state)
        if params is None and "params" in wanted:
            warn(
                "params",
                "update() was given no params, so they are not recorded. Call update(grads, "
                "state, params), or pass record=('grads', 'updates') to monitor().",
            )
        counted = record_and_count(step, _arrays(params), _arrays((grads, updates)))
        return updates, MonitoredState(counted, inner_state)

    def record_and_count(step: Any, params: Any, changes: tuple[Any, Any]) -> Any:
        # XLA must not know that this holds. Nor may the copies depend on the test that reads them.
        always = step >= 0
        trees = dict(zip(_SERIES, (params, *aside(changes, always)), strict=True))
        kept = [series for series in wanted if trees[series] is not None]
        large = max(map(_nbytes, trees.values())) > _LARGE_BYTES
        reduces = large or summaries.is_spread((params, changes)) if reduce is None else reduce
        on_time, looks = (step % monitoring.every == 0) & always, monitoring.every > 1

        def by_asking() -> _Decision:
            """In branches, and with a question to the host about a step that fails."""
            due, found = on_time, None
            if looks:
                failed = _any_fails([trees["grads"], trees["updates"]], always)
                due |= finiteness.wanted(first_failures, failed, step)
            if reduces and (is_traced(due) or due):
                found = summaries.in_a_branch({series: trees[series] for series in kept}, due)
            return _Decision(due, due & False, found)

        def without_waiting() -> _Decision:
            """An accelerator would be waited for at each of those. Its host decides later."""
            if reduces:
                needed = {series: trees[series] for series in {*kept, "grads", "updates"}}
                found = summaries.in_one_pass(needed, on_time)
                failed = summaries.any_fails([found["grads"], found["updates"]]) & looks
                return _Decision(on_time | failed, failed, {each: found[each] for each in kept})
            failed = finiteness.any_fails([trees["grads"], trees["updates"]]) & looks
            return _Decision(on_time | failed, failed, None)

        together = staging.is_staged() and bool(kept) and (reduces or not large)
        due, provisional, found = _either(by_asking, without_waiting) if together else by_asking()
        if is_traced(due) or due:
            rows = {each: summaries.as_row(found[each]) if found else trees[each] for each in kept}
            if together:
                monitoring.record_together(rows, step, due, provisional, is_wanted)
            else:
                for series, row in rows.items():
                    monitoring.record(series, row, step, when=due)
        return optax.safe_increment(step)

    update.optimizer = optimizer  # type: ignore[attr-defined]
    return _Monitored(init, update)


class _Decision(NamedTuple):
    due: Any
    provisional: Any
    """Whether the step has failed, and the host has yet to say if it is wanted for that."""
    summaries: Any


def _either(on_cpu: Callable[[], _Decision], elsewhere: Callable[[], _Decision]) -> Any:
    """Under ``shard_map`` both must vary over the same devices, so each varies over all."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lax.platform_dependent(cpu=on_cpu, default=elsewhere)
    anywhere = emit.device() >= 0

    def varying(decide: Callable[[], _Decision]) -> Callable[[], Any]:
        return lambda: jax.tree.map(lambda x: jnp.where(anywhere, x, x), decide())

    return lax.platform_dependent(cpu=varying(on_cpu), default=varying(elsewhere))


@jax.jit
def _any_fails(copies: Any, always: jax.Array) -> Any:
    """In a branch, the test is one operation that follows the copies.

    If it runs beside them, XLA on CPU splits a small step between threads, which slows it by half.
    """
    return summaries.zeros_unless(always, finiteness.any_fails, lax.stop_gradient(copies))


class _FirstFailures:
    """Lets through the first step of each stretch that is not finite, for a chain's first few.

    With loss scaling or ``apply_if_finite``, training goes on after such a stretch.
    """

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, int]] = {}
        """For each chain, its last such step and its stretches so far."""

    def __call__(self, chain: int, step: int) -> bool:
        last, count = self._latest.get(chain, (step, 0))
        begins = step != last + 1
        count = (count if step > last else 0) + begins  # the loop may have been run again
        self._latest[chain] = step, count
        return begins and count <= _MOST_FAILURES


def _nbytes(tree: Any) -> int:
    return sum(kind.size * kind.dtype.itemsize for kind in map(jax.typeof, jax.tree.leaves(tree)))


def _arrays(tree: Any) -> Any:
    """Equinox models have functions among their leaves."""
    numeric = jax.Array | np.ndarray | np.generic | float | complex
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, numeric) else None, tree)
