"""Has moved."""

from monitor_core.protocol.messages import *  # noqa: F403
