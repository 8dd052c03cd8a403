"""The ticket by which the server recognises the processes of one multi-host job.

JAX's only public way for processes to agree on something is a collective, which would hang, or
pair with the user's next one, unless all of them came to it. So the server joins their writers.
"""

import functools
import hashlib
import ipaddress
import itertools
import os
import platform
import time
from contextlib import suppress

import psutil

from monitor_client import runtime
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Ticket
from monitor_core.settings import Server

# Each is the same in all the processes of one job, where a launcher sets it.
_JOB_VARIABLES = (
    "JAX_COORDINATOR_ADDRESS",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "OMPI_MCA_orte_hnp_uri",
    "PMIX_NAMESPACE",
    "SLURM_RESTART_COUNT",
)
_FIRST_USER_PORT = 1024
_FOR_EVER = 2.0**32

_opened_by_hand = 0


def ticket(server: Server, resume: str | None, by_hand: bool, by_id: bool = False) -> Ticket:
    """For the next run that this process opens. The nth of each process are one run."""
    global _opened_by_hand
    ordinal, _opened_by_hand = _opened_by_hand, _opened_by_hand + by_hand
    launcher = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    return Ticket(
        key=_digest(runtime.process_count(), ordinal, resume, launcher),
        by_hand=by_hand,
        # All the processes of such a job come, so clocks that differ need not keep them apart.
        alive=(0.0, _FOR_EVER) if by_id and launcher[2] else _lifetime(),
        # These two name a single job, and a proxy on the way may disguise its coordinator.
        contacts=() if launcher[0] or launcher[2] else _contacts(server),
    )


@functools.cache
def _lifetime() -> tuple[float, float]:
    """From its start until it is first seen in the job. The job came together in between."""
    try:
        return psutil.Process().create_time(), time.time()
    except (psutil.Error, OSError):
        return 0.0, time.time()


def _contacts(server: Server) -> tuple[str, ...]:
    """The addresses at which it has reached others, or been reached. One is the coordinator's."""
    found = set()
    with suppress(psutil.Error, OSError):
        sockets = psutil.Process().net_connections("tcp")
        listening = {each.laddr[1] for each in sockets if each.laddr and not each.raddr}
        for each in sockets:
            if each.laddr and each.raddr:
                host, port = each.laddr if each.laddr[1] in listening else each.raddr
                if port >= _FIRST_USER_PORT and port != server.port:
                    found.add((port, _digest(_machine(host), port)))
    return tuple(digest for _, digest in itertools.islice(sorted(found), limits.CONTACTS))


def _machine(host: str) -> str:
    address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    return platform.node() if address.is_loopback else str(address)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
