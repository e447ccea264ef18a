"""A TCP relay that holds every byte back, to stand in for a distant server."""

import contextlib
import queue
import socket
import threading
import time

from benchmarks import processes
from benchmarks.processes import HOST


def _carry(source, sink, delay):
    held = queue.SimpleQueue()

    def release():
        with contextlib.suppress(OSError):
            for due, data in iter(held.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    threading.Thread(target=release, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            held.put((time.monotonic() + delay, data))
    held.put(None)


def _join(near, port, delay):
    if port is None:
        if not (request := near.recv(4096)):
            return
        port = int(request.split()[1].rpartition(b":")[2])
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    with contextlib.suppress(OSError):
        far = socket.create_connection((HOST, port))
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_carry, args=(far, near, delay), daemon=True).start()
        _carry(near, far, delay)


def _serve(own_port, port, delay):
    listener = socket.create_server((HOST, own_port))
    while True:
        near, _ = listener.accept()
        threading.Thread(target=_join, args=(near, port, delay), daemon=True).start()


def in_front_of(stack, port, round_trip):
    """The port of a new relay. With `port` None, each client names one in an HTTP CONNECT."""
    own_port = processes.unused_port()
    processes.start(stack, _serve, own_port, port, round_trip / 2, listens_on=own_port)
    return own_port
