"""Has moved."""

from monitor_core.health.examination import *  # noqa: F403
