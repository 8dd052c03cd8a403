"""This module names the axes of a model's sites after the plates that they are in."""

from contextlib import suppress
from typing import Any

import jax.numpy as jnp
from numpyro.primitives import Messenger

from monitor_core.protocol import limits


class Plates(Messenger):  # type: ignore[misc]
    """Listens while NumPyro sets a fit up, so that the model need not be run once more for it."""

    def __init__(self) -> None:
        super().__init__()
        self.dims: dict[str, list[str | None]] = {}

    def postprocess_message(self, site: dict[str, Any]) -> None:
        is_kept = site["type"] in ("sample", "deterministic", "param") and not site.get(
            "is_observed"
        )
        with suppress(Exception):  # a site of an odd kind has no labels, and the fit goes on
            if is_kept and hasattr(site["value"], "shape") and any(names := _dimensions(site)):
                cut = [name[: limits.NAME_CHARS] if name else None for name in names]
                self.dims.setdefault(str(site["name"]), cut)


def _dimensions(site: dict[str, Any]) -> list[str | None]:
    """A plate counts its axis from the right, before those of one event."""
    shape, plates = jnp.shape(site["value"]), site.get("cond_indep_stack", ())
    stated = site.get("kwargs", {}).get("event_dim")
    if site["type"] == "sample":
        stated = getattr(site["fn"], "event_dim", None)
    # A deterministic site does not say how many axes an event has, so the sizes must tell.
    ends = range(len(shape) + 1) if stated is None else [len(shape) - stated]
    fitting = [
        end
        for end in ends
        if all(end + plate.dim >= 0 and shape[end + plate.dim] == plate.size for plate in plates)
    ]
    names: list[str | None] = [None] * len(shape)
    for plate in plates if len(fitting) == 1 else ():
        names[fitting[0] + plate.dim] = str(plate.name)
    of_an_event = list(site.get("infer", {}).get("event_dims", ()))  # as ArviZ reads them
    if 0 < len(of_an_event) <= len(shape):
        names[-len(of_an_event) :] = map(str, of_an_event)
    return names
