"""32 clients call an exported MLP, with batching and without: `make bench-serving`.

Each sends one row in the Open Inference Protocol's binary form, and waits for its reply. They are
bare sockets in one process, so that they leave the cores to the server. It rewrites the table in
the docs.
"""

import asyncio
import json
import statistics
import time

import numpy as np

import tapewire as tw
from benchmarks import report
from benchmarks.wire import workloads as w
from tests.support import servers

_CLIENTS, _SECONDS, _ROUNDS = 32, 3, 3


def _request(model, row):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, len(row)]}
    tensor["parameters"] = {"binary_data_size": row.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    return (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n"
        f"Content-Length: {len(head) + row.nbytes}\r\n\r\n{head}"
    ).encode() + row.tobytes()


async def _client(port, model, row, until):
    """Gives each reply's values."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    request, replies = _request(model, row), []
    while time.perf_counter() < until:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        length = int(head.partition(b"\r\ncontent-length: ")[2].split()[0])
        replies.append((await reader.readexactly(length))[-40:])
    writer.close()
    return np.frombuffer(b"".join(replies), np.float32).reshape(-1, 10)


async def _rate(port, model, rows, expected):
    began = time.perf_counter()
    found = await asyncio.gather(*(_client(port, model, x, began + _SECONDS) for x in rows))
    seconds = time.perf_counter() - began
    for replies, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(replies - wanted, 0, atol=1e-4)
    return sum(map(len, found)) / seconds


def main():
    rows = np.random.default_rng(0).standard_normal((_CLIENTS, 784), np.float32)
    expected, rates = w.logits(w.WEIGHTS, rows), {"plain": [], "batched": []}
    with servers.in_process() as server, tw.connect(server.url):
        weights, spec = [*map(tw.asarray, w.WEIGHTS)], tw.TensorSpec(("batch", 784), "float32")
        for model, size in zip(rates, (None, _CLIENTS), strict=True):
            tw.export(model, lambda x: w.logits(weights, x), spec, max_batch_size=size)
        port = int(server.url.rpartition(":")[2])
        for model in [*rates] * (1 + _ROUNDS):  # they take turns, and the first round compiles
            rates[model].append(asyncio.run(_rate(port, model, rows, expected)))
    plain, batched = (statistics.median(x[1:]) for x in rates.values())
    heads = ["Requests/s without batching", f"With `max_batch_size={_CLIENTS}`", "Gain"]
    row = [report.number(plain), report.number(batched), f"{batched / plain:.2f}"]
    report.publish("serving", [heads, row])


if __name__ == "__main__":
    main()
