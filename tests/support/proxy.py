"""A bad network, as a TCP proxy on loopback."""

import contextlib
import socket
import struct
import threading
import time

_RESET = struct.pack("ii", 1, 0)


class _Wire:
    """One connection. It is cut once `budget` bytes have passed, both ways together."""

    def __init__(self, proxy, near, far, budget):
        self._proxy, self._ends, self._budget = proxy, (near, far), budget
        self._lock = threading.Lock()
        self.is_silent = False

    def cut(self):
        for end in self._ends:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(end, socket.SHUT_RDWR)

    def _carry(self, source, sink, gate):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                gate.wait(60)
                time.sleep(self._proxy.pause)
                with self._lock:
                    left, self._budget = self._budget, max(self._budget - len(data), 0)
                if not self.is_silent:
                    sink.sendall(data[: min(left, len(data))])
                if left <= len(data):
                    self._proxy.cuts += left > 0
                    if left % 2:  # and what the system still holds is lost too
                        sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                    break
        if not self.is_silent:
            self.cut()

    def run(self):
        near, far = self._ends
        back = threading.Thread(target=self._carry, args=(far, near, self._proxy.down), daemon=True)
        back.start()
        self._carry(near, far, self._proxy.up)
        back.join()


class Proxy:
    """`budget()` gives each connection's bytes. Bytes flow while `up` and `down` are set."""

    def __init__(self, server, budget=lambda: 2**62, wrap=lambda end: end):
        self._port, self._wrap = int(server.url.rpartition(":")[2]), wrap
        self.budget, self.cuts, self.is_open, self.pause = budget, 0, True, 0
        self.up, self.down, self._wires = threading.Event(), threading.Event(), set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def cut(self):
        for wire in self._wires.copy():
            wire.cut()

    def swallow(self):
        """The connections of now lose every byte, and neither end hears that the other has gone."""
        for wire in self._wires.copy():
            wire.is_silent = True

    def _serve(self, near, budget):
        with contextlib.suppress(OSError), near, self._wrap(near) as near:
            if self.is_open:
                with socket.create_connection(("127.0.0.1", self._port)) as far:
                    for end in (near, far):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._wires.add(wire := _Wire(self, near, far, budget))
                    wire.run()
                    self._wires.remove(wire)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                arguments = self._listener.accept()[0], self.budget()
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def __enter__(self):
        self.up.set(), self.down.set()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.up.set(), self.down.set()
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
