"""The second program, for one form of a step's arguments."""

import fnmatch
import inspect
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import lax

from monitor_client.nans import dataflow
from monitor_client.nans.invocation import Invocation, Staged
from monitor_client.probing import keys, measuring
from monitor_client.probing.graph import BORDERS, Graph, reach
from monitor_client.probing.layers import Model
from monitor_client.probing.measuring import STATISTICS, CannotFollowError
from monitor_client.tracing import jax_internals, sites, staging
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.jax_internals import Values
from monitor_client.tracing.packing import path_of
from monitor_client.tracing.walker import LOOPS, unmarked
from monitor_core import interrupts
from monitor_core.protocol import limits
from monitor_core.protocol.records import Description

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_USED_UP = (Iterator, np.random.Generator, np.random.RandomState, random.Random)
_STEP_NAME = re.compile(r"(^|/)(i|step|iteration|global_step)$")
_SHOWN = 3


class Program:
    def __init__(self, call: Invocation, staged: Staged, keep: Sequence[str]) -> None:
        """It holds on to none of the call's arrays."""
        self.arguments = staged.arguments
        """Their places among the call's leaves."""
        self._code, self._patterns = staged.code, keep
        paths = leaf_names(call)
        self._model = Model(
            Graph(staged.code), [paths[at] for at in self.arguments], staged.outputs
        )
        ordered = self._model.layers()
        self._order = np.array([position for position, _ in ordered], np.int32)
        self.layers = tuple(layer for _, layer in ordered)
        self._kept = {
            layer.name for layer in self.layers if any(_matches(layer.name, p) for p in keep)
        }
        self._counter, self.records_its_step = _counter(staged, paths)
        self._compiled = jax.jit(self.jax_monitor_probe)

    def check(self) -> None:
        if self._obstacle:
            raise CannotFollowError(self._obstacle)

    @cached_property
    def _obstacle(self) -> str | None:
        for operation in self._model.graph.operations:
            if operation.name not in BORDERS and jax_internals.cannot_run_twice(operation.eqn):
                return (
                    f"it has an effect that must not happen twice, at "
                    f"{jax_internals.source_line(operation.eqn)}. Move that out of the step."
                )
        if not self.layers:
            return (
                "none of its arguments is the weight of a product, a convolution or a lookup. "
                "Pass it the weights, and do not close over them."
            )
        return None

    @cached_property
    def gaps(self) -> list[str]:
        """What it could not follow, for the user."""
        found, weights = [], self._model.weights
        if missed := self._model.missed:
            found.append(f"it cannot see what uses {_listed(missed)}, so that has no statistics.")
        if not any(weight.update.gradient for weight in weights):
            found.append(
                "no gradient of jax.grad leads to its results, so grad_rms is 0. Wrap the whole "
                "step, with its gradient and its update."
            )
        elif all(weight.update.result is None for weight in weights):
            found.append("it returns no new weights, so update_ratio is 0. Wrap the update too.")
        labels = [layer.name for layer in self.layers]
        for pattern in self._patterns:
            if not any(_matches(label, pattern) for label in labels):
                found.append(f"keep has {pattern!r}, which matches none of {_listed(labels)}.")
        return found

    @cached_property
    def records(self) -> bool:
        return sites.records(self._code)

    @cached_property
    def records_in_a_loop(self) -> bool:
        recording = (op for op in self._model.graph.operations if sites.records(op.eqn))
        return any(unmarked(eqn)[0] in LOOPS for each in recording for eqn in each.eqns)

    @cached_property
    def forward_inputs(self) -> list[int]:
        """The places of the float arrays that some layer's output is made of, smallest first."""
        outputs = (weight.uses[0].output for weight in self._model.weights)
        made_of = set(reach(outputs, lambda value: value.maker.inputs if value.maker else []))
        given = zip(self._model.graph.arguments, self.arguments, strict=True)
        found = [(x.size, at) for x, at in given if x in made_of and x.is_float and x.shape]
        return [at for _, at in sorted(found)]

    def key_watch(self, call: Invocation) -> keys.KeyWatch:
        numbers = (at for at, leaf in enumerate(call.leaves) if type(leaf) in (int, float))
        draws = keys.draws(self._model, self.arguments, leaf_names(call))
        return keys.KeyWatch(call.tree, draws, [at for at in numbers if at not in self.arguments])

    def description(self) -> Description:
        return Description(
            dims=dict.fromkeys(STATISTICS, ("layer",)),
            coords={"layer": tuple(layer.name for layer in self.layers)},
            layers=self.layers,
        )

    def step_of(self, call: Invocation) -> Any:
        """By the step's own count, or None if it keeps none."""
        if self._counter is None or self._counter.source is None:
            return None
        count = call.leaves[self._counter.source]
        return count + self._counter.plus if self._counter.plus else count

    def run(self, call: Invocation) -> tuple[dict[str, Any], dict[str, Any]]:
        """The statistics, and the outputs that are kept."""
        given = [call.leaves[at] for at in self.arguments]
        try:
            return self._compiled([lax.stop_gradient(x) if is_tracer(x) else x for x in given])  # type: ignore[no-any-return]
        except Exception as error:  # or each recorded call would trace and compile it again
            if not interrupts.raised(error):
                self._obstacle = str(error)
            raise

    def jax_monitor_probe(self, arguments: Values) -> tuple[dict[str, Any], dict[str, Any]]:
        """The name is what users see in a profile."""
        found = measuring.measure(self._code, self._model.weights, self._kept, arguments)
        return dict(zip(STATISTICS, found.statistics[:, self._order], strict=True)), found.outputs


class Programs:
    """Those of one step. Each new shape of a batch needs another, as the step itself does."""

    def __init__(self, keep: Sequence[str]) -> None:
        self._keep = keep
        self._known: list[tuple[object, Values, Program | CannotFollowError]] = []
        """Each with the form of its call, and the leaves that are not its arguments."""

    def of(self, call: Invocation) -> Program:
        if staging.is_staged():  # its jaxpr may close over tracers
            return self._make(call, [])
        form = call.tree, [_form(leaf) for leaf in call.leaves]
        alike = [(static, program) for known, static, program in self._known if known == form]
        found = next((p for static, p in alike if not _changed(static, call.leaves)), None)
        if found is None:
            if len(self._known) >= limits.PROBE_PROGRAMS:
                raise CannotFollowError(
                    f"its arguments have had {limits.PROBE_PROGRAMS} shapes or static values, "
                    "and calls with yet others are left out. Pad the batches to a few shapes."
                )
            try:
                found = self._make(call, _changed(alike[-1][0], call.leaves) if alike else [])
                given = set(found.arguments)
            except CannotFollowError as error:
                found, given = CannotFollowError(*error.args), set(call.kept)
            static = [_GIVEN if at in given else leaf for at, leaf in enumerate(call.leaves)]
            self._known.append((form, static, found))
        if isinstance(found, CannotFollowError):
            raise CannotFollowError(*found.args)
        return found

    def _make(self, call: Invocation, changed: list[int]) -> Program:
        """Nothing says which Python numbers are static. So as many as can be are arguments."""
        numbers = [at for at, leaf in enumerate(call.leaves) if type(leaf) in (int, float)]
        arrays = [at for at, leaf in enumerate(call.leaves) if isinstance(leaf, _ARRAYS)]
        choices: tuple[list[int], ...] = (numbers, [at for at in changed if at in numbers], [])
        for traced in dict.fromkeys(map(tuple, choices)):
            try:
                staged = call.stage_at(sorted([*arrays, *traced]))
            except Exception as error:
                if interrupts.raised(error):
                    raise
                text = str(error).partition("\n")[0].removeprefix("trace_nans(): ")
                failure = f"{type(error).__name__}: {text}"
            else:
                return Program(call, staged, self._keep)
        raise CannotFollowError(
            f"it cannot be traced. Wrap only the part that you could pass to jax.jit. {failure}"
        )


def check_repeatable(fn: Callable[..., Any], call: Invocation) -> None:
    """For a function that is not jitted. To trace it, its Python code must run once more."""
    reached, appends = list(call.leaves), False
    if inspect.isfunction(fn):
        with interrupts.suppress(ValueError):  # a variable that it closes over is not set yet
            outer = inspect.getclosurevars(fn)
            reached += [*outer.nonlocals.values(), *outer.globals.values()]
        appends = "append" in fn.__code__.co_names and any(type(each) is list for each in reached)
    if appends or any(isinstance(each, _USED_UP) for each in reached):
        raise CannotFollowError(
            "it is not jitted, and fetches from an iterator, draws on the host or appends to a "
            "list, which must not happen twice. Wrap the jitted step inside it."
        )


_GIVEN: Any = object()


def _form(leaf: Any) -> object:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, _ARRAYS) else type(leaf)


def _changed(static: Values, leaves: Values) -> list[int]:
    pairs = enumerate(zip(static, leaves, strict=True))
    return [at for at, (old, new) in pairs if old is not _GIVEN and old is not new and old != new]


def leaf_names(call: Invocation) -> list[str]:
    """Without the ``value`` that ends the path of an NNX variable."""
    keyed = jax.tree.leaves_with_path(jax.tree.unflatten(call.tree, call.leaves))
    value = jax.tree_util.GetAttrKey("value")
    return [path_of(keys[:-1] if keys[-1] == value else keys) for keys, _ in keyed]


def _counter(staged: Staged, paths: Sequence[str]) -> tuple[dataflow.InputPlus | None, bool]:
    """The leaf that the step records under, or adds 1 to, or that is named as a step.

    And whether it is the first, and no epoch. The others may stand still, or begin again.
    """
    inputs = jax_internals.inputs(staged.code)
    slots: list[int | None] = [*[None] * (len(inputs) - len(staged.arguments)), *staged.arguments]

    def named(positions: Iterable[int]) -> dict[int, str]:
        return {slot: paths[slot] for at in positions if (slot := slots[at]) is not None}

    integers = named(at for at, var in enumerate(inputs) if dataflow.is_index(var.aval))
    if recorded := dataflow.recorded_step(staged.flow, slots, integers, from_python=False):
        if recorded.source not in integers:
            return None, False
        return recorded, not dataflow.OTHER_COUNTS.search(integers[recorded.source])
    counting = dataflow.likeliest_step(named(staged.flow.counters()), needs_a_name=False)
    if counting is None:
        counting = next((at for at, path in integers.items() if _STEP_NAME.search(path)), None)
    return None if counting is None else dataflow.InputPlus(counting), False


def _matches(label: str, pattern: str) -> bool:
    """A pattern may also be just some of the label's parts, such as ``layer01``."""
    whole = label.partition("[")[0]
    return pattern == label or any(
        fnmatch.fnmatchcase(f"/{each}/", f"*/{pattern}/*") for each in (label, whole)
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
