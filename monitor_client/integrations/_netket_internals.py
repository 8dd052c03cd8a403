"""All that we rely on in NetKet, and that it does not promise."""

import sys
from typing import Any

LOGGER_ORDER = 10
"""The ``callback_order`` of NetKet's own loggers. Callbacks that add observables come earlier."""

_ENDLESS = 2**31  # a driver that runs until some time aims at a step that it never reaches


def total_steps(driver: Any) -> int | None:
    """The count of steps at which the driver's ``run`` will end, if that is known."""
    total = getattr(driver, "_target_step", _ENDLESS)
    return total if total < _ENDLESS else None


def swallows_interrupts() -> bool:
    """At a prompt or in a notebook, Ctrl-C ends a driver's ``run`` and raises nothing."""
    return hasattr(sys, "ps1")
