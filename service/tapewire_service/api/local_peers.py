"""Whose program is at the other end of a loopback connection. Linux tells, through sock_diag(7)."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from tapewire.errors import Unavailable

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY, _LOOPBACK_INTERFACE, _LISTENING = 0xFFFFFFFF, 1, 10
_REQUEST = struct.Struct("=IHH8x BB2xI 36sIII")  # nlmsghdr and inet_diag_req_v2
_ENDS = struct.Struct("!HH16s16s")  # the start of inet_diag_sockid
_REPLY = struct.Struct("=4xH10x xB62xII")  # nlmsghdr and inet_diag_msg
_OVERFLOW_UID, _EVERY_UID = 65534, ["0", "0", "4294967295"]
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int
    """It is 0 once no program holds the socket, and `uid` then means nothing."""


def _find(near: Address, far: Address) -> _Socket | None:
    """Return the TCP socket at `near` that is connected to `far`, or else the one listening there.

    The result is None if there is neither, or if this system does not tell.
    """
    if sys.platform != "linux":
        return None
    here, there = ipaddress.ip_address(near[0]), ipaddress.ip_address(far[0])
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(socket.AF_INET if here.version == 4 else socket.AF_INET6, socket.IPPROTO_TCP, _ANY),
        _ENDS.pack(near[1], far[1], here.packed, there.packed),
        *(_LOOPBACK_INTERFACE, _ANY, _ANY),
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel answers within the send
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise Unavailable(f"cannot tell whose connection this is: {error.strerror}") from None
        return None
    if len(reply) < _REPLY.size:
        return None
    kind, *fields = _REPLY.unpack_from(reply)
    return _Socket(*fields) if kind == _SOCK_DIAG_BY_FAMILY else None


def _may_be_anyone(uid: int) -> bool:
    """Return whether this is the uid by which a user namespace shows all who are not in it."""
    return uid == _OVERFLOW_UID and Path("/proc/self/uid_map").read_text().split() != _EVERY_UID


def can_tell(server: Address) -> bool:
    """Return whether this system shows its sockets' owners, given an address that is listening."""
    return _find(server, server) is not None


def is_a_stranger(client: Address | None, server: Address) -> bool:
    """Return whether a connection to this server may be from anyone but its own user or root.

    On a system that cannot tell, nobody counts as a stranger.
    """
    peer = _find(client, server) if client else None
    if peer is None or not peer.inode or peer.state == _LISTENING:  # the client has gone
        return can_tell(server)
    return peer.uid not in (0, os.geteuid()) or _may_be_anyone(peer.uid)
