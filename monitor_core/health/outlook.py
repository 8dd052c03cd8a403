"""Has moved."""

from monitor_core.health.convergence import *  # noqa: F403
