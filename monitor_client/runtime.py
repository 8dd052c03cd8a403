"""What a run asks of JAX's runtime. Nothing here imports JAX or starts its backend early."""

import sys
from contextlib import suppress


def wait_for_rows() -> None:
    """Waits for the loops that this thread has dispatched."""
    if (jax := sys.modules.get("jax")) is not None:
        with suppress(Exception):  # a loop's own error is raised where its result is used
            jax.effects_barrier()


def devices() -> tuple[str, ...]:
    """Call only once a row exists: before that, users may still configure the backend."""
    found = sys.modules["jax"].devices()
    return tuple(f"{device.platform}:{device.id} ({device.device_kind})" for device in found)
