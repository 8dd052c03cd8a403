"""The server that ``mc.serve()`` starts, which lives for as long as its parent process.

The parent holds the other end of stdin, and writes to it to end the server. If the parent itself
ends, however it does, that closes only after its exit handlers have sent their last rows.
"""

import os
import signal
import sys
import threading

from monitor_server.cli import commands


def main() -> None:
    threading.Thread(target=_end_with_parent, args=(_take_stdin(),), daemon=True).start()
    sys.exit(commands.main(["serve", *sys.argv[1:]]))


def _take_stdin() -> int:
    """Moves the pipe to a descriptor of its own.

    NumPy's and SciPy's libraries look at stdin as they load, which on Windows waits for any read
    of it that is under way (numpy#24290).
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would leave it no time to drain
