"""This module holds ``describe``, with which a user says what a series is."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from monitor_client.lifecycle import active
from monitor_client.tracing import arguments, labels, versions
from monitor_core import settings
from monitor_core.protocol import limits
from monitor_core.protocol.records import HIGHEST_COUNT, Description


def describe(
    name: str,
    *,
    draws: bool | None = None,
    warmup: int | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Iterable[Any]] | None = None,
) -> None:
    """Says whether a series is a sampler's draws, where its warm-up ends, and what its labels are.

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
    """
    if settings.disabled():
        return
    name = arguments.name("describe", name)
    call = f"describe({name!r})"
    _check_known(call, "coords", list(coords.values()) if isinstance(coords, Mapping) else coords)
    said = Description(
        draws=_draws(call, draws),
        warmup=_warmup(call, warmup),
        dims=None if dims is None else labels.dims(call, dims),
        coords=None if coords is None else labels.coords(call, coords),
    )
    if said == Description():
        raise TypeError(f"{call} says nothing. Pass draws, warmup, dims or coords.")
    if said.nbytes > limits.LABEL_BYTES:
        raise ValueError(
            f"{call}: the labels take {said.nbytes / limits.MIB:.1f} MiB, over the limit of "
            f"{limits.LABEL_BYTES // limits.MIB} MiB. Leave the longest dimensions out of coords."
        )
    say(name, said)


def say(name: str, said: Description) -> None:
    active.prepare()
    if versions.is_tracing():
        active.legend(name).description |= said
        if not active.opened():  # code may be compiled before its run is opened
            return
    if recorder := active.current():
        recorder.describe(name, said)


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


def _check_known(call: str, argument: str, value: Any) -> None:
    if any(map(arguments.is_tracer, value if isinstance(value, list) else [value])):
        raise TypeError(
            f"{call}: {argument} is traced, but must be known at trace time. List it in jax.jit's "
            "static_argnames, or call describe() outside the traced function."
        )


def _shown(value: object) -> str:
    return f"the {type(value).__name__} {labels.shown(value)}"
