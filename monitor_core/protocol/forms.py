"""Has moved."""

from monitor_core.protocol.admission import *  # noqa: F403
