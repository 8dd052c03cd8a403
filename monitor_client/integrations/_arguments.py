"""This module checks the arguments that the integrations have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from monitor_client.tracing import arguments
from monitor_core import names


def every(call: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{call}(): every is {value!r}, but must be an int, such as every=10.")
    if value < 1:
        raise ValueError(
            f"{call}(): every is {value}, but must be at least 1. To record nothing, set "
            "JAX_MONITOR_DISABLED=1."
        )
    return int(value)


def prefix(call: str, name: object) -> str:
    return "" if name is None else f"{names.check(call, name)}/"


def chain(call: str, value: Any) -> Any:
    return None if value is None else arguments.chain(call, value)


def strings(argument: str, value: object) -> tuple[str, ...]:
    """One string, or several."""
    items = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not items or not all(isinstance(item, str) for item in items):
        raise TypeError(f"monitor(): {argument} is {value!r}. Pass a list of one or more names.")
    return tuple(dict.fromkeys(map(str, items)))
