"""Windows will not replace or move a file that is being read, nor read one that is being replaced.

The reader may be a virus scanner. Each of them lets go in a moment, so this module waits for that.
"""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

_PATIENCE_SECONDS = 2.0 if sys.platform == "win32" else 0.0
_PAUSE_SECONDS = 0.01
_Value = TypeVar("_Value")


def when_free(action: Callable[[], _Value]) -> _Value:
    """Does ``action``, which opens, replaces or moves a file."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_PAUSE_SECONDS)
