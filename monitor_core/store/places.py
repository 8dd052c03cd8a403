"""Has moved."""

from monitor_core.store.files import *  # noqa: F403
