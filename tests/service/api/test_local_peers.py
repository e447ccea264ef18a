"""Telling whose a loopback connection is, on real sockets."""

import errno
import os
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tapewire as tw
from tapewire_service.api import local_peers
from tapewire_service.api.local_peers import is_a_stranger
from tests.support import accounts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")


@pytest.fixture(params=["127.0.0.1", "::1"])
def link(request):
    """A client's socket, and the addresses of the client and the server."""
    family = socket.AF_INET6 if ":" in request.param else socket.AF_INET
    try:
        listener = socket.create_server((request.param, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {request.param}")
    server = listener.getsockname()[:2]
    with listener, socket.create_connection(server) as client, listener.accept()[0]:
        yield client, (client.getsockname()[:2], server)


def test_the_servers_own_user_is_known_even_after_a_half_close(link):
    client, ends = link
    assert not is_a_stranger(*ends)
    client.shutdown(socket.SHUT_WR)
    assert not is_a_stranger(*ends)


@accounts.as_root
def test_another_account_is_a_stranger_unless_it_runs_the_server(link, monkeypatch):
    client, ends = link
    os.fchown(client.fileno(), accounts.NOBODY, -1)
    assert is_a_stranger(*ends)
    os.fchown(client.fileno(), 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    assert not is_a_stranger(*ends)


@pytest.mark.parametrize(("uid", "is_refused"), [(1000, False), (accounts.NOBODY, True)])
def test_a_user_namespace_shows_every_outsider_as_nobody(link, uid, is_refused):
    code = f"from {local_peers.__name__} import *; print(is_a_stranger(*{link[1]}))"
    command = ["unshare", f"--map-user={uid}", sys.executable, "-c", code]
    if subprocess.run([*command[:2], "true"], capture_output=True).returncode:
        pytest.skip("this machine has no user namespaces")
    assert subprocess.check_output(command, text=True) == f"{is_refused}\n"


@pytest.mark.parametrize("resets", [False, True])
def test_a_client_that_has_gone_does_not_pass_for_root(link, resets):
    client, ends = link
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    client.close()
    assert is_a_stranger(*ends) and is_a_stranger(None, ends[1])


def test_a_system_that_does_not_tell_lets_in_and_a_shortage_does_not(link, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    client, ends = link
    client.close()
    monkeypatch.setattr(local_peers, "socket", SimpleNamespace(**vars(socket) | {"socket": fail}))
    code = errno.EPROTONOSUPPORT
    assert not is_a_stranger(*ends) and not local_peers.can_tell(ends[1])
    code = errno.EMFILE
    with pytest.raises(tw.Unavailable, match="open files"):
        is_a_stranger(*ends)
