"""Has moved."""

from monitor_core.analysis.search import *  # noqa: F403
