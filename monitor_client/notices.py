"""All that the client tells the user goes through this module.

Warnings go through ``logging``, not ``warnings``: under ``-W error`` they would raise into the
loop, and a blanket ``filterwarnings("ignore")`` would hide that rows are being dropped.
"""

import logging
import sys
from collections.abc import Hashable
from contextlib import suppress

_log = logging.getLogger("jax_monitor")


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # stderr may be closed
        sys.stderr.write(f"jax-monitor: {message}\n")
        sys.stderr.flush()


def warn(message: str) -> None:
    _log.warning("jax-monitor: warning: %s", message)


class Once:
    """Warns once for each topic."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def reset(self, topic: Hashable) -> None:
        self._topics.discard(topic)
