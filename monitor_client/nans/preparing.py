"""This module makes the keeper for one call, and lists the values that it needs from the device."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.nans.flow import Passed, is_index
from monitor_client.nans.invocation import Invocation, Staged
from monitor_client.nans.keeper import Keeper, Replayable, Source
from monitor_client.nans.quota import Quota
from monitor_client.recording.packed import CallSite
from monitor_client.tracing import leaves, packing, versions
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.versions import Values
from monitor_core.protocol.records import MOST_RESULTS

_STEP_NAMES = ("monitored_steps", r"step|iter|(^|/)(i|t|it|k|idx|index)$", "count")
"""What an integer that counts the steps may be called, the likeliest first."""
_OTHER_COUNTS = re.compile("rng|seed|epoch|mini_step|gradient_step|inner_opt_state", re.IGNORECASE)
"""NNX counts its random draws, and Optax's MultiSteps updates once in several steps."""


def keeper_for(
    quota: Quota,
    call: Invocation,
    staged: Staged | None,
    flags: Any,
    outputs: Values,
    number: int | None,
) -> tuple[Keeper, Values]:
    """``staged`` is None if the call cannot be traced, and ``number`` unless it is from Python."""
    label = f"trace_nans({quota.series.rpartition('/')[0]!r})"
    slots, operands = leaves.flatten(label, call.inputs(), None)
    slot_of = {at: slot for slot, at in enumerate(call.kept)}
    integers = {
        slot: slots[slot].path
        for at, slot in slot_of.items()
        if type(call.leaves[at]) is int or is_index(call.leaves[at])
    }
    program, recorded, step = None, None, None
    closed_over: Values = []
    if staged:
        constants, places = versions.constants(staged.code), []
        for each in constants:
            places.append(len(slots) + len(closed_over) if is_tracer(each) else None)
            closed_over += [each] * is_tracer(each)
        places += [slot_of[at] for at in staged.arguments]
        inputs = [*constants, *(call.leaves[at] for at in staged.arguments)]
        sources = [_source(*pair) for pair in zip(inputs, places, strict=True)]
        x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        program = Replayable(staged.code, sources, staged.outputs, staged.tested, x64)
        recorded = _recorded_step(staged, places, integers, from_python=number is not None)
        step = recorded or _counter(staged, places, integers, from_python=number is not None)
    if step is None and number is not None:
        named = _likeliest(integers, needs_a_name=True)
        step = Passed(None, number) if named is None else Passed(named)
    scalars = (
        x for x in outputs if not np.ndim(x) and jnp.issubdtype(jnp.result_type(x), jnp.floating)
    )
    results = [] if recorded else list(scalars)[:MOST_RESULTS]
    others, more = leaves.flatten(label, [*closed_over, *results, flags], None)
    site = CallSite("rows", quota.series, (*slots, *(replace(slot, path="") for slot in others)))
    packing.check_limits(site, 1)
    keeper = Keeper(quota, site, len(slots), step, not recorded, len(results), program)
    return keeper, [*operands, *more]


def _recorded_step(
    staged: Staged, slots: Sequence[int | None], integers: dict[int, str], from_python: bool
) -> Passed | None:
    """The user's own rows come before a library's, which may count otherwise, and before bars."""

    def doubts(recorded: tuple[CallSite, Passed]) -> tuple[bool, ...]:
        site, (source, _) = recorded
        slot = None if source is None else slots[source]
        is_other = slot is not None and bool(_OTHER_COUNTS.search(integers.get(slot, "")))
        return is_other, site.kind == "progress", site.tag is not None

    for _, (source, plus) in sorted(staged.flow.recorded_steps, key=doubts):
        if source is not None and slots[source] is not None:
            return Passed(slots[source], plus)
        if source is None and from_python:  # in compiled code, a fixed step is no loop's
            return Passed(None, plus)
    return None


def _counter(
    staged: Staged, slots: Sequence[int | None], integers: dict[int, str], from_python: bool
) -> Passed | None:
    """An integer that its name or its use gives away."""
    counting = {slots[at] for at in staged.flow.counters()}
    counters = {slot: path for slot, path in integers.items() if slot in counting}
    traced = {slot: path for slot, path in integers.items() if slot in slots}
    for candidates, needs_a_name in (
        (counters, True),
        (traced, True),
        (counters, False),
        (traced, from_python),
    ):
        if (found := _likeliest(candidates, needs_a_name)) is not None:
            return Passed(found)
    return None


def _likeliest(integers: dict[int, str], needs_a_name: bool) -> int | None:
    paths = {slot: path for slot, path in integers.items() if not _OTHER_COUNTS.search(path)}
    for pattern in _STEP_NAMES:
        if named := [slot for slot, path in paths.items() if re.search(pattern, path)]:
            return named[0]
    return next(iter(paths)) if len(paths) == 1 and not needs_a_name else None


def _source(leaf: Any, slot: int | None) -> Source:
    if slot is None:
        return Source(None, lambda _: leaf)
    dtype = jax.typeof(leaf).dtype
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return Source(slot, partial(jax.random.wrap_key_data, impl=jax.random.key_impl(leaf)))
    if dtype == jax.dtypes.float0:
        return Source(slot, lambda value: np.zeros(value.shape, dtype))
    return Source(slot, lambda value: np.asarray(value).astype(dtype))
