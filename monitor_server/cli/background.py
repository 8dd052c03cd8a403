"""``mc.serve()`` starts this module, which serves for as long as its parent process lives.

The parent holds the other end of stdin. However it ends, that closes only after its exit
handlers have sent their last rows.
"""

import os
import signal
import sys
import threading

from monitor_server.cli import entry


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.exit(entry.main(["serve", *sys.argv[1:]]))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
