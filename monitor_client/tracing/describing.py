"""``describe``, with which a user says what a series is. It takes labels as ArviZ does."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast, get_args

import numpy as np

from monitor_client import labels
from monitor_client.lifecycle import active
from monitor_client.tracing import arguments, jax_internals
from monitor_core import settings
from monitor_core.protocol import limits
from monitor_core.protocol.records import HIGHEST_COUNT, Description, Goal


def describe(
    name: str,
    *,
    draws: bool | None = None,
    warmup: int | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Iterable[Any]] | None = None,
    goal: Goal | None = None,
    ignore: Iterable[str] = (),
) -> None:
    """Says what a series is: a sampler's draws with a warm-up, labelled, or what the run aims at.

    Call it while the run is open, before or after the rows. What it says is stored with the run,
    and is used by the page, findings, ``open_run``, ``to_arviz`` and CSV files. A later call
    changes only what it mentions. In traced code it costs the loop nothing.

    >>> import numpy as np, monitor_client as mc
    >>> with mc.run() as run:
    ...     mc.describe("state", draws=True, warmup=2)
    ...     mc.describe("state", dims={"mu": ["county"]}, coords={"county": ["Aitkin", "Anoka"]})
    ...     for step in range(10):
    ...         _ = mc.snapshot("state", {"mu": np.ones((4, 2))}, step, chain=np.arange(4))
    >>> mc.to_arviz(run.url).posterior["mu"].sel(county="Anoka").shape
    (4, 8)

    Args:
        name: The series, as given to ``snapshot``.
        draws: Whether its rows are a sampler's draws, whatever its name suggests.
        warmup: The first step after its warm-up. It makes the series draws, unless you say not.
        dims: For each leaf, by its path, the names of its axes, without the chain and the step.
            For a series that is one array, use the series' name in place of a path.
        coords: For each of those names, a label for each position along that axis. Numbers stay
            numbers, and other labels are stored as text.
        goal: ``"min"`` or ``"max"``, for the scalar that the run aims at. ``name`` is then as in
            ``list_runs``, such as ``"val/score"``. It leads the page, and decides the verdict.
        ignore: The paths of leaves of draws that the verdict and ``Converged`` leave out.
    """
    if settings.disabled():
        return
    name = arguments.name("describe", name)
    call = f"describe({name!r})"
    _check_known(call, "coords", list(coords.values()) if isinstance(coords, Mapping) else coords)
    description = Description(
        draws=_draws(call, draws),
        warmup=_warmup(call, warmup),
        dims=None if dims is None else labels.read_dims(call, dims),
        coords=None if coords is None else labels.read_coords(call, coords),
        goal=_goal(call, goal),
        ignore=_ignore(call, ignore),
    )
    if description == Description():
        raise TypeError(f"{call} says nothing. Pass draws, warmup, dims, coords, goal or ignore.")
    if description.nbytes > limits.LABEL_BYTES:
        raise ValueError(
            f"{call}: the labels take {description.nbytes / limits.MIB:.1f} MiB, over the limit of "
            f"{limits.LABEL_BYTES // limits.MIB} MiB. Leave the longest dimensions out of coords."
        )
    store(name, description)


def store(name: str, description: Description) -> None:
    active.prepare()
    if jax_internals.is_tracing():
        active.traced_description(name).description |= description
        if not active.opened():  # code may be compiled before its run is opened
            return
    if recorder := active.current():
        recorder.describe(name, description)


def _draws(call: str, value: Any) -> bool | None:
    _check_known(call, "draws", value)
    if not isinstance(value, bool | np.bool_ | None):
        raise TypeError(
            f"{call}: draws is {_shown(value)}, but must be True or False. It says whether the "
            "series holds a sampler's draws, and not how many."
        )
    return None if value is None else bool(value)


def _warmup(call: str, value: Any) -> int | None:
    if value is None:
        return None
    _check_known(call, "warmup", value)
    fix = "Pass the first step after the warm-up, as given to snapshot()."
    step = None
    with suppress(TypeError):
        step = operator.index(value)
    if step is None or isinstance(value, bool):
        raise TypeError(f"{call}: warmup is {_shown(value)}, but must be an integer. {fix}")
    if not 0 <= step <= HIGHEST_COUNT:
        raise ValueError(f"{call}: warmup is {step}, but must be from 0 and below 2**63. {fix}")
    return step


def _goal(call: str, value: Any) -> Goal | None:
    if value is None or (isinstance(value, str) and value in get_args(Goal)):
        return cast(Goal | None, value)
    raise ValueError(
        f'{call}: goal is {_shown(value)}, but must be "min" or "max". It says which way is better.'
    )


def _ignore(call: str, value: Any) -> tuple[str, ...] | None:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    paths = tuple(itertools.islice(value, limits.LEAVES + 1)) if is_list else (value,)
    if not all(isinstance(path, str) for path in paths):
        raise TypeError(
            f'{call}: ignore is {_shown(value)}, but must list paths of leaves: ignore=["z"].'
        )
    if len(paths) > limits.LEAVES or any(len(path) > limits.PATH_CHARS for path in paths):
        raise ValueError(
            f"{call}: ignore takes up to {limits.LEAVES:,} paths of {limits.PATH_CHARS:,} "
            "characters. List only leaves that the series has."
        )
    return paths or None


def _check_known(call: str, argument: str, value: Any) -> None:
    if any(map(arguments.is_tracer, value if isinstance(value, list) else [value])):
        raise TypeError(
            f"{call}: {argument} is traced, but must be known at trace time. List it in jax.jit's "
            "static_argnames, or call describe() outside the traced function."
        )


def _shown(value: object) -> str:
    return f"the {type(value).__name__} {labels.short(value)}"
