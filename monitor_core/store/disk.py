"""Has moved."""

from monitor_core.store.local import *  # noqa: F403
