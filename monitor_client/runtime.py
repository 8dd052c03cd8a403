"""Asks JAX's runtime about devices and pending rows. It never imports JAX or starts it early."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from monitor_core import interrupts

_BRIEF_SECONDS = 2.0
_POLL_SECONDS = 0.01

_traced = False
_waits: list[Callable[[], None]] = []


def expect_rows() -> None:
    """Says that JAX has met one of our calls, so that its backend may be asked about them."""
    global _traced
    _traced = True


def also_wait(wait: Callable[[], None]) -> Callable[[], None]:
    """Has ``wait_for_rows`` call ``wait``, for rows that JAX's own barrier does not know of."""
    _waits.append(wait)
    return wait


def wait_for_rows() -> bool:
    """Waits for the loops that this thread has dispatched, and says whether they have ended."""
    if (jax := sys.modules.get("jax")) is None:
        return True
    if interrupts.running():
        return wait_briefly()
    for wait in (jax.effects_barrier, *_waits):
        with interrupts.suppress(Exception):  # it is raised where the loop's result is used
            wait()
    return True


def wait_briefly() -> bool:
    """The same after a signal: steps that are under way may end, but a loop may have hours left.

    ``effects_barrier`` has no timeout, so this watches the results that the program holds.
    """
    deadline = time.monotonic() + _BRIEF_SECONDS
    for array in sys.modules["jax"].live_arrays() if _traced else ():
        with interrupts.suppress(Exception):  # it may have been donated since
            while not array.is_ready():
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
    return True


def transfers_allowed() -> AbstractContextManager[None]:
    """The user's ``jax_transfer_guard`` is meant for their transfers, not for ours."""
    return sys.modules["jax"].transfer_guard("allow")  # type: ignore[no-any-return]


def process_count() -> int:
    """Above 1 only in a ``jax.distributed`` job, and only there does it start the backend."""
    jax = sys.modules.get("jax")
    return int(jax.process_count()) if jax and jax.distributed.is_initialized() else 1


def process_index() -> int | None:
    """None unless the job has several processes."""
    return int(sys.modules["jax"].process_index()) if process_count() > 1 else None


def devices() -> tuple[str, ...]:
    """Call only once a row exists: before that, users may still configure the backend."""
    found = sys.modules["jax"].devices()
    return tuple(f"{device.platform}:{device.id} ({device.device_kind})" for device in found)


def device_bytes() -> int | None:
    """In use on the fullest device of this process, if they say. It too needs a row to exist."""
    found = (device.memory_stats() or {} for device in sys.modules["jax"].local_devices())
    return max((each["bytes_in_use"] for each in found if "bytes_in_use" in each), default=None)
