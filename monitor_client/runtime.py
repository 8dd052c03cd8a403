"""This module asks JAX's runtime about a run. It never imports JAX or starts its backend early."""

import sys
from contextlib import suppress


def wait_for_rows() -> None:
    """Waits for the loops that this thread has dispatched."""
    if (jax := sys.modules.get("jax")) is not None:
        with suppress(Exception):  # a loop's own error is raised where its result is used
            jax.effects_barrier()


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
