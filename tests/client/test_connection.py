"""The client's end of the socket, under interruptions, a slow network and TLS."""

import contextlib
import socket
import ssl
import subprocess
import threading

import numpy as np

import tapewire as tw
from tests.support import servers

_INTERRUPTED = """
import random, signal, sys, numpy as np, tapewire as tw

total, one = tw.Variable(np.zeros(3000)), np.ones(3000)
add = tw.function(lambda x: [total.assign_add(x), None][1])
add(one)
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda lost: None  # one may land in a finalizer
random.seed(0)
begun = ended = 1
for _ in range(800):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
        for _ in range(20):
            begun += 1
            add(one)
            ended += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
    total.numpy()
found = set(total.numpy())
print(len(found), begun - ended > 150, ended <= found.pop() <= begun)
"""


def test_an_interrupted_call_happens_whole_or_not_at_all(server):
    done = servers.run_python(_INTERRUPTED, TAPEWIRE_URL=server.url)
    assert (done.stderr, done.stdout) == ("", "1 True True\n")


@contextlib.contextmanager
def relay(server, wrap, flowing):
    """A port that leads to the server. Bytes go towards it only while `flowing` is set."""

    def carry(source, sink, gate):
        with contextlib.suppress(OSError):
            while gate.wait(30) and (data := source.recv(1 << 16)):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            socket.socket.shutdown(sink, socket.SHUT_RDWR)

    def serve():
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        with wrap(listener.accept()[0]) as near, socket.create_connection(address) as far:
            always.set()
            back = threading.Thread(target=carry, args=(far, near, always))
            back.start()
            carry(near, far, flowing)
            back.join()

    always, thread = threading.Event(), threading.Thread(target=serve, daemon=True)
    flowing.set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread.start()
        yield listener.getsockname()[1]
        thread.join(30)


def test_calls_return_while_the_network_stalls_and_keep_their_order(server):
    flowing, rows = threading.Event(), np.random.default_rng(0).normal(size=(100, 10_000))
    with relay(server, lambda x: x, flowing) as port, tw.connect(f"127.0.0.1:{port}"):
        step, found, expected = (
            tw.function(lambda x, row: x * 0.5 + row),
            tw.asarray(rows[0]),
            rows[0],
        )
        flowing.clear()
        for row in rows:
            found, expected = step(found, given := row.copy()), expected * 0.5 + row
            given[:] = 0
        flowing.set()
        np.testing.assert_array_equal(found.numpy(), expected)


def test_a_session_works_through_a_tls_proxy(server, tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName="
    request += "IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    x = np.arange(500_000.0)
    with (
        relay(
            server, lambda x: context.wrap_socket(x, server_side=True), threading.Event()
        ) as port,
        tw.connect(f"https://127.0.0.1:{port}"),
    ):
        np.testing.assert_array_equal((tw.asarray(x) + 1).numpy(), x + 1)
