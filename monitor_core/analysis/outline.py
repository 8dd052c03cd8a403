"""Has moved."""

from monitor_core.analysis.rows import *  # noqa: F403
