"""``probe``, which runs a second program beside a training step, at every nth call.

The step itself is called as it stands, so no bit of its result can change.
"""

import functools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import notices
from monitor_client.buffering import buffered, with_methods_of
from monitor_client.lifecycle import active
from monitor_client.nans.invocation import Invocation
from monitor_client.probing.keys import KeyWatch
from monitor_client.probing.measuring import CannotFollowError
from monitor_client.probing.program import Program, Programs, check_repeatable
from monitor_client.probing.stopwatch import Stopwatch
from monitor_client.recording.recorder import Recorder
from monitor_client.tracing import (
    calls,
    changes,
    describing,
    flax_internals,
    jax_internals,
    sites,
    staging,
    summaries,
    via_step_output,
)
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.jit_options import parameter_names
from monitor_core import interrupts, names, settings
from monitor_core.protocol.system import ProbedStep

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

SERIES = "layers"
_EARLY_CALLS = (1, 2, 8, 16, 24)
"""Where the keys are compared and the step is timed, so that a short run has those findings too."""
_EARLY_GAP, _LATER_GAP = 8, 32  # the fewest calls between two timings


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
    >>> mc.open_run(run.url)["layers"]["dead"].sel(chain=0, layer="params/hidden").values.tolist()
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
            return state.compiled_call(args, kwargs)  # type: ignore[no-any-return]
        return state.python_call(args, kwargs)  # type: ignore[no-any-return]

    changes.explained(call)
    return with_methods_of(fn, call, _Ahead(fn, state))  # type: ignore[no-any-return]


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


@dataclass
class _Shared:
    """Between the probes of one run."""

    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    series: dict[str, tuple[object, Callable[[], object]]] = field(default_factory=dict)
    """By name: the step that has it, and that step's probe while it lives."""


_shared: weakref.WeakKeyDictionary[object, _Shared] = weakref.WeakKeyDictionary()


@dataclass
class _InRun:
    """What a probe knows of its calls from Python in one run."""

    run: Recorder | None
    stopwatch: Stopwatch
    calls: int = 0
    due: int = 0
    """The next call that needs more than the step itself."""
    timed: int = 0
    first_step: int | None = None
    keys: KeyWatch | None = None
    described: set[str] = field(default_factory=set)


class _Probe:
    def __init__(self, fn: Callable[..., Any], every: int, keep: tuple[str, ...]) -> None:
        self._fn, self._every = fn, every
        self._step = fn
        """What to call. It is buffered once the step has turned out to record."""
        self._name = names.valid(getattr(getattr(fn, "func", fn), "__name__", "the step"))
        self._parameters = parameter_names(fn)
        self._is_jitted = via_step_output.wrap_jitted(fn) is not None
        self._programs = Programs(keep)
        self._warn = notices.Once()
        self._now = _InRun(None, Stopwatch())

    def python_call(self, args: Any, kwargs: Any, compiled: Any = None) -> Any:
        """``compiled`` is the step, if it was compiled ahead of time."""
        now = self._now
        if (run := active.current()) is not now.run and run:
            now = self._now = _InRun(run, _shared.setdefault(run, _Shared()).stopwatch)
        now.stopwatch.note_call()
        number, now.calls = now.calls, now.calls + 1
        if number < now.due:
            return (compiled or self._step)(*args, **kwargs)
        return self._examined_call(now, number, args, kwargs, compiled)

    def _examined_call(
        self, now: _InRun, number: int, args: Any, kwargs: Any, compiled: Any
    ) -> Any:
        """We come before the step, which may donate its arguments."""
        every, is_plain = self._every, not jax_internals.is_tracing()
        now.due = min(n for n in (*_EARLY_CALLS, (number // every + 1) * every) if n > number)
        is_timed = is_plain and number >= now.timed + (
            _EARLY_GAP if number < _LATER_GAP else _LATER_GAP
        )
        now.timed = number if is_timed else now.timed
        is_timed = is_timed and now.stopwatch.is_idle((args, kwargs))
        began, measured = time.perf_counter(), None
        with self._guard():
            if number % every == 0:
                measured = self._record_now(now, self._invocation(args, kwargs), number, is_plain)
            if is_plain and now.keys and now.keys.suspects:
                now.keys.compare(self._invocation(args, kwargs), number)
        now.stopwatch.leave_out(time.perf_counter() - began)
        step = functools.partial(compiled or self._step, *args, **kwargs)
        result = (
            now.stopwatch.time(id(self), step, (args, kwargs), measured) if is_timed else step()
        )
        self._report(now)
        return result

    def _report(self, now: _InRun) -> None:
        draw, (idle, work) = now.keys and now.keys.reused, now.stopwatch.reading
        site = draw.site if draw else None
        seen = ProbedStep(
            function=self._name,
            step=now.first_step,
            work_seconds=work,
            idle_seconds=idle,
            same_key=draw.key if draw else None,
            file=site and names.valid(site.file),
            line=site and site.line,
        )
        if now.run:  # two steps may have one name
            now.run.system.probed[self._name, min(now.described, default="")] = seen

    def compiled_call(self, args: Any, kwargs: Any) -> Any:
        with self._guard():
            args = self._record_when_due(self._invocation(args, kwargs), args)
        return self._step(*args, **kwargs)

    def _invocation(self, args: Any, kwargs: Any) -> Invocation:
        return Invocation(self._fn, self._parameters, args, kwargs)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """An error of the user's own is raised by the step, which comes next."""
        try:
            with jax.transfer_guard("allow"):
                yield
        except Exception as error:
            if interrupts.raised(error):
                raise
            reason = error if isinstance(error, CannotFollowError) else f"it met {error!r}"
            self._warn("lost", f"probe() records no layers of {self._name}: {reason}")

    def _program(self, call: Invocation) -> Program:
        if not self._is_jitted and not staging.is_staged():
            check_repeatable(self._fn, call)
        program = self._programs.of(call)
        if program.records and self._step is self._fn:
            gains = self._is_jitted or program.records_in_a_loop
            self._step = buffered(self._fn) if gains else self._fn
        program.check()
        for gap in program.gaps:
            self._warn(gap, f"probe() of {self._name}: {gap}")
        return program

    def _record_now(self, now: _InRun, call: Invocation, number: int, is_plain: bool) -> Any:
        program = self._program(call)
        counted = program.step_of(call)
        if now.first_step is None:
            known = counted is not None and not is_tracer(counted)
            now.first_step = max(int(counted) - number, 0) if known else 0
            if self._is_jitted and is_plain:  # any other function may close over a fresh key
                now.keys = program.key_watch(call)
        measured, series = program.run(call), self._series(program, holds=True)
        if series not in now.described:
            now.described.add(series)
            describing.store(series, program.description())
        _record(series, measured, counted if program.records_its_step else now.first_step + number)
        return measured

    def _record_when_due(self, call: Invocation, args: Any) -> Any:
        """Returns the arguments to go on with, which have the same values."""
        program = self._program(call)
        series = self._series(program, holds=False)
        step = program.step_of(call)
        if step is None:
            self._warn(
                "uncounted",
                f"probe() of {self._name} finds no count of the steps among its arguments, so in "
                "compiled code it measures every call, which is slow. Pass it the iteration's "
                "number as an argument named step, or carry an integer and add 1 to it.",
            )
            _record(series, program.run(call), None, self._every)
        else:

            def record() -> Any:
                _record(series, program.run(call), step, self._every)
                return np.int32(1)

            due = summaries.in_any_lane(step % self._every == 0)
            branch = lax.cond(due, record, lambda: np.int32(2))
            args = _after(branch > 0, args, [call.leaves[at] for at in program.forward_inputs])
        describing.store(series, program.description())
        return args

    def _series(self, program: Program, holds: bool) -> str:
        """A second step in a run, as of a GAN, has a series of its own. A cell run again does not.

        A traced call ``holds`` none, since each trace may make its probe anew.
        """
        run = active.current() if active.opened() else active.traced_description(SERIES)
        taken = _shared.setdefault(run, _Shared()).series
        model = self._name, [(layer.name, layer.shape) for layer in program.layers]
        free = (n for n, (its, held) in taken.items() if its == model and held() in (None, self))
        name = next(free, f"{SERIES}_{len(taken) + 1}" if taken else SERIES)
        if holds or name not in taken:
            taken[name] = model, (weakref.ref(self) if holds else lambda: None)
        return name


class _Ahead:
    """Stands for a jitted step or a later stage of it, so that it is still probed once compiled."""

    def __init__(self, stage: Any, owner: _Probe) -> None:
        self._stage, self._owner = stage, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._owner.python_call(args, kwargs, self._stage)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stage"), name)
        return (
            functools.partial(self._next, name) if name in ("trace", "lower", "compile") else found
        )

    def _next(self, name: str, /, *args: Any, **kwargs: Any) -> "_Ahead":
        stage = self._stage
        if isinstance(stage, jax_internals.JITTED) and sites.records(
            stage.trace(*args, **kwargs).jaxpr
        ):
            stage = buffered(stage)
        return _Ahead(getattr(stage, name)(*args, **kwargs), self._owner)


def _record(series: str, measured: tuple[Any, Any], step: Any, every: int = 1) -> None:
    statistics, outputs = measured
    calls.snapshot(series, statistics, step, every=every)
    if outputs:
        calls.snapshot(f"{series}/outputs", outputs, step, every=every)


def _after(always: jax.Array, args: tuple[Any, ...], inputs: list[Any]) -> tuple[Any, ...]:
    """``args``, with the first of ``inputs`` that can be replaced made to depend on ``always``.

    XLA orders operations only by their data. Unless it knows that the branch has read the weights
    before the step overwrites them, it copies them all at every step.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # it might then vary over more devices
        return args
    plain = {at: each for at, each in enumerate(args) if not flax_internals.objects(each)}
    owners = {id(leaf): at for at, each in plain.items() for leaf in jax.tree.leaves(each)}
    chosen = next((x for x in inputs if is_tracer(x) and id(x) in owners), None)
    if chosen is None:
        return args
    at, copy = owners[id(chosen)], jnp.where(always, chosen, jnp.zeros_like(chosen))
    return *args[:at], jax.tree.map(lambda x: copy if x is chosen else x, args[at]), *args[at + 1 :]
