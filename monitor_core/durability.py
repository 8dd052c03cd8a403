"""Has moved."""

from monitor_core.filesystem import *  # noqa: F403
