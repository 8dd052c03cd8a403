"""``probe``, which runs a second program beside a training step, at every nth call.

The step itself is called as it stands, so no bit of its result can change.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import notices
from monitor_client.buffering import buffered, with_methods_of
from monitor_client.lifecycle import active
from monitor_client.nans.invocation import Invocation, parameter_names
from monitor_client.probing.program import CannotFollowError, Program, Programs
from monitor_client.tracing import calls, describing, jax_internals, staging
from monitor_core import interrupts, settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

SERIES = "layers"


def probe(
    fn: Callable[_Arguments, _Result], *, every: int = 100, keep: Iterable[str] = ()
) -> Callable[_Arguments, _Result]:
    """``fn``, a training step, with the same results. It also records each layer's statistics.

    It finds the layers by following the step's arguments, so the model needs no change. It also
    does what ``buffered`` does. [Layers](layers.md) explains the series ``layers``.

    >>> import jax, jax.numpy as jnp, monitor_client as mc
    >>> @mc.probe
    ... @jax.jit
    ... def step(params, x):
    ...     loss = lambda p: jnp.mean((jax.nn.relu(x @ p["hidden"]) @ p["out"] - 1) ** 2)
    ...     return jax.tree.map(lambda w, g: w - 0.01 * g, params, jax.grad(loss)(params))
    >>> params = {"hidden": jnp.array([[1.0, -1.0]]), "out": jnp.ones((2, 1))}
    >>> with mc.run() as run:
    ...     for _ in range(300):
    ...         params = step(params, jnp.full((8, 1), 2.0))
    >>> mc.open_run(run.url)["layers"]["dead"].sel(layer="params/hidden").values.tolist()
    [0.5, 0.5, 0.5]

    Args:
        fn: One whole step, with its gradient and its update. Its weights are among its arguments.
        every: Records the first call, and then each one that is this many later.
        keep: Patterns such as ``"*/attention/*"``. The outputs of the layers whose labels match
            are stored whole, in the series ``layers/outputs``.
    """
    if not callable(fn):
        raise TypeError(
            f"probe() takes a function, not {type(fn).__name__}. "
            "Write probe(step)(params, batch), not probe(step(params, batch))."
        )
    state = _Probe(fn, _checked_every(every), _checked_keep(keep))

    @functools.wraps(fn, updated=())
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if settings.disabled():
            return fn(*args, **kwargs)
        if jax_internals.is_tracing() and staging.is_staged():
            state.compiled_call(args, kwargs)
        else:
            state.python_call(args, kwargs)
        return state.step(*args, **kwargs)  # type: ignore[no-any-return]

    return with_methods_of(fn, call)  # type: ignore[no-any-return]


def _checked_every(every: Any) -> int:
    if isinstance(every, bool) or not isinstance(every, int | np.integer):
        raise TypeError(f"probe(): every is {every!r}, but must be an integer, such as 100.")
    if not 0 < every < 2**31:
        raise ValueError(f"probe(): every is {every}, but must be from 1 and below 2**31.")
    return operator.index(every)


def _checked_keep(keep: Any) -> tuple[str, ...]:
    patterns = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(each, str) for each in patterns):
        raise TypeError(
            f"probe(): keep is {keep!r}, but must hold patterns of layers' labels, such as "
            'keep=["*/hidden/*"].'
        )
    return patterns


class _Probe:
    def __init__(self, fn: Callable[..., Any], every: int, keep: tuple[str, ...]) -> None:
        self.step = fn
        """What to call. It is buffered once the step has turned out to record."""
        self._fn, self._every, self._keep = fn, every, keep
        self._name, self._parameters = getattr(fn, "__name__", "the step"), parameter_names(fn)
        self._programs = Programs(keep)
        self._warn = notices.Once()
        self._run: object = None
        self._calls = 0
        self._first_step: int | None = None
        self._described: dict[str, Program] = {}

    def python_call(self, args: Any, kwargs: Any) -> None:
        """It comes before the step, which may donate its arguments."""
        if (run := active.current()) is not self._run:
            self._run, self._calls, self._first_step, self._described = run, 0, None, {}
        number, self._calls = self._calls, self._calls + 1
        if number % self._every == 0:
            self._guarded(lambda call: self._record_now(call, number), args, kwargs)

    def compiled_call(self, args: Any, kwargs: Any) -> None:
        self._guarded(self._record_when_due, args, kwargs)

    def _guarded(self, record: Callable[[Invocation], None], args: Any, kwargs: Any) -> None:
        """An error of the user's own is raised by the step, which comes next."""
        try:
            with jax.transfer_guard("allow"):
                record(Invocation(self._fn, self._parameters, args, kwargs))
        except Exception as error:
            if interrupts.raised(error):
                raise
            reason = error if isinstance(error, CannotFollowError) else f"it met {error!r}"
            self._warn("lost", f"probe() records no layers of {self._name}: {reason}")

    def _program(self, call: Invocation) -> Program:
        program = self._programs.of(call)
        if program.gains_by_buffering(self._fn) and self.step is self._fn:
            self.step = buffered(self._fn)
        program.check()
        for gap in program.gaps:
            self._warn(gap, f"probe() of {self._name}: {gap}")
        return program

    def _record_now(self, call: Invocation, number: int) -> None:
        program = self._program(call)
        if self._first_step is None:
            counted = program.step_of(call)
            known = counted is not None and not calls.is_traced(counted)
            self._first_step = max(int(counted) - number, 0) if known else 0
        series = _series_of(self._name, program, self)
        if series not in self._described:
            self._described[series] = program
            describing.store(series, program.description(series))
        _record(series, program.run(call), self._first_step + number)

    def _record_when_due(self, call: Invocation) -> None:
        program = self._program(call)
        series = _series_of(self._name, program, None)
        step = program.step_of(call)
        if step is None:
            self._warn(
                "uncounted",
                f"probe() of {self._name} finds no count of the steps among its arguments, so in "
                "compiled code it measures every call, which is slow. Carry an integer through "
                "the step and add 1 to it, or put probe around the function that Python calls.",
            )
            _record(series, program.run(call), None, self._every)
        else:
            record = lambda: _record(series, program.run(call), step, self._every)
            lax.cond(_in_any_lane(step % self._every == 0), record, lambda: None)
        describing.store(series, program.description(series))


def _record(series: str, measured: tuple[Any, Any], step: Any, every: int = 1) -> None:
    statistics, outputs = measured
    calls.snapshot(series, statistics, step, every=every)
    if outputs:
        calls.snapshot(f"{series}/outputs", outputs, step, every=every)


@jax.custom_batching.custom_vmap
def _in_any_lane(due: jax.Array) -> jax.Array:
    """Under ``vmap``, a ``cond`` whose lanes could differ would run its branch at every step."""
    return due


@_in_any_lane.def_vmap
def _over_lanes(_: int, __: Any, due: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(jnp.any(due)), False


_taken: weakref.WeakKeyDictionary[object, dict[str, tuple[object, Callable[[], object]]]]
_taken = weakref.WeakKeyDictionary()
"""For each run and each name of a series: the step that has it, and that step's probe."""


def _series_of(step: str, program: Program, owner: _Probe | None) -> str:
    """A second step in a run, as of a GAN, has a series of its own. A cell run again does not."""
    run = active.current() if active.opened() else active.traced_description(SERIES)
    taken = _taken.setdefault(run, {})
    model = step, [(layer.name, layer.shape) for layer in program.layers]
    free = (n for n, (its, held) in taken.items() if its == model and held() in (None, owner))
    name = next(free, f"{SERIES}_{len(taken) + 1}" if taken else SERIES)
    taken[name] = model, (weakref.ref(owner) if owner else lambda: None)
    return name
