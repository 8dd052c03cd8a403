"""The servers that ``mc.serve()`` and ``run(store=)`` start, which live as long as their parent.

The parent holds the other end of stdin, and writes to it to end the server. If the parent itself
ends, however it does, that closes only after its exit handlers have sent their last rows.
"""

import os
import signal
import socket
import sys
import threading

from monitor_core import settings
from monitor_server.cli import commands


def serve() -> None:
    threading.Thread(target=_end_with_parent, args=(_take_stdin(),), daemon=True).start()
    sys.exit(commands.main(["serve", "--guest", *sys.argv[1:]]))


def serve_job() -> None:
    """Its arguments are the store, and the descriptor of a socket that listens."""
    pipe, (folder, descriptor) = _take_stdin(), sys.argv[1:]
    from monitor_core.store.root import StoreError
    from monitor_server.cli import launch

    listener, token = socket.socket(fileno=int(descriptor)), settings.variable("TOKEN")
    try:
        launch.serve_job(folder, listener, token, lambda: os.read(pipe, 1))
    except StoreError as error:
        sys.exit(f"error: {str(error).replace('with --store', 'as the store')}")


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
