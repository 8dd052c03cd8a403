"""Tells which user of this machine holds the other end of a TCP connection.

Linux says so through sock_diag(7), in one lookup however many sockets there are. Other systems
only let a user look through the sockets of their own processes.
"""

import hashlib
import hmac
import ipaddress
import os
import socket
import struct
import sys
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

from monitor_core import interrupts

Address: TypeAlias = tuple[Any, ...]
"""A host's number and a port, as a socket gives them."""

PROOF_PATH = "api/proof"
_STRETCH_ROUNDS = 100_000
_ROOT = 0

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16s4x8s")  # nlmsghdr and inet_diag_req_v2
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")  # nlmsghdr and inet_diag_msg
_ANY_STATE, _NO_COOKIE, _LISTENING = 0xFFFF_FFFF, b"\xff" * 8, 10

_last_listener = os.getpid()


class _Socket(NamedTuple):
    listens: bool
    user: int


@cache
def can_tell() -> bool:
    """Whether this system names the user of a socket."""
    with interrupts.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as listener:
        return _listener_at(listener.getsockname()) is not None
    return False


def is_local(near: Address, far: Address) -> bool:
    return _number(far).is_loopback or _number(far) == _number(near)


def is_own_client(near: Address, far: Address) -> bool:
    """For a server. Root is a stranger too, since what it runs may relay for any user."""
    found = _look_up(far, near)
    return found is not None and not found.listens and found.user == os.geteuid()


def is_own_server(address: Address) -> bool:
    """For a client. Root can read its files anyway, and holds the ports that Docker publishes.

    It asks for the listener, since a connection has no user until it is accepted.
    """
    if can_tell():
        return _listener_at(address) in (os.geteuid(), _ROOT)
    return _own_process_listens(address)


def proof(token: str, challenge: str, server: Address) -> str:
    """Shows that a server has the token. With its address in it, no other can pass it on."""
    message = f"{_number(server)} {server[1]} {challenge}".encode(errors="replace")
    return hmac.new(_stretched(token), message, hashlib.sha256).hexdigest()


@lru_cache(maxsize=8)
def _stretched(token: str) -> bytes:
    """Any user may ask for a proof, so guessing the token from one must be slow."""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"jax-monitor", _STRETCH_ROUNDS)


def _number(address: Address) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    number = ipaddress.ip_address(address[0].partition("%")[0])
    return getattr(number, "ipv4_mapped", None) or number


def _listener_at(address: Address) -> int | None:
    found = _look_up(address, (address[0], 0))  # with no such connection, the listener answers
    return found.user if found else None


def _look_up(own: Address, other: Address) -> _Socket | None:
    """The socket at ``own`` that packets from ``other`` reach, if a process holds it."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if _number(own).version == 4 else socket.AF_INET6
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, _ANY_STATE),
        *(own[1].to_bytes(2), other[1].to_bytes(2), _number(own).packed, _number(other).packed),
        _NO_COOKIE,
    )
    with (
        interrupts.suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(request)
        kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(8192, socket.MSG_DONTWAIT))
        if kind == _SOCK_DIAG_BY_FAMILY and inode:  # a closed socket has none, and may show as root
            return _Socket(state == _LISTENING, user)
    return None


def _own_process_listens(address: Address) -> bool:
    import psutil  # slow to load, and Linux has no need of it

    global _last_listener
    user, port, number = psutil.Process().username(), address[1], _number(address)
    for pid in (_last_listener, *reversed(psutil.pids())):
        with interrupts.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).username() == user and any(
                each.status == psutil.CONN_LISTEN
                and each.laddr[1] == port
                and (_number(each.laddr) == number or _number(each.laddr).is_unspecified)
                for each in process.net_connections("tcp")
            ):
                _last_listener = pid
                return True
    return False
