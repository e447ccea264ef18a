import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tapewire as tw
from tests.support import servers
from tests.support.rest import ok


def test_a_hundred_sessions_work_while_fifty_wait(size):
    calls, spec = size(50, 2000), tw.TensorSpec((), "int64")

    def work(pair):
        seed, total = pair
        for i in range(calls):
            total.assign_add(seed + i)
        return int(total)

    with (
        servers.in_process() as process,
        servers.client(process) as http,
        ThreadPoolExecutor(150) as pool,
        contextlib.ExitStack() as stack,
    ):
        waits, totals = [], []
        for i in range(50):
            stack.enter_context(tw.connect(process.url))
            feed = tw.Feed("f", spec)
            waits.append(
                tw.function(feed.dequeue)().future() if i % 2 else pool.submit(feed.dequeue)
            )
        for _ in range(100):
            stack.enter_context(tw.connect(process.url))
            totals.append(tw.Variable(0))
        servers.until(lambda: ok(http.get("/v1/feeds/f"))["waiting"] == 50)
        assert [*pool.map(work, enumerate(totals))] == [
            sum(range(x, x + calls)) for x in range(100)
        ]
        assert not any(x.done() for x in waits)
        feed.fill(range(50))
        assert sorted(int(x.result(60)) for x in waits) == [*range(50)]
        print(f"{100 * calls} calls; {servers.resident_bytes(process) / 1e6:.0f} MB")


_CALLING = """
import gc, numpy as np, tapewire as tw
session, w = tw.connect(), tw.Variable(np.ones(8))
step = tw.function(lambda x, k: np.tanh(x * w + k))
x = tw.asarray(np.ones(8))
while count := int(input()):
    for i in range(count // 100):
        with tw.GradientTape() as tape:
            y = step(x, 0.5)
        w -= tape.gradient(y, w) * 0
        for k in range(96):
            x = step(x, k + 0.5)
        x.numpy()
    gc.collect()
    print(session.stats()["live_tensors"], flush=True)
"""


def test_memory_is_flat_at_both_ends(size):
    calls = size(100_000, 1_000_000)

    def after(count):
        print(count, file=client.stdin, flush=True)
        live = int(client.stdout.readline())
        return np.array([live, *map(servers.resident_bytes, (process, client))])

    with (
        servers.in_process() as process,
        servers.start_python(_CALLING, TAPEWIRE_URL=process.url) as client,
    ):
        before = after(30_000)
        growth = after(calls) - before
    print(
        f"{calls} calls; server {before[1]:,} {growth[1]:+,}; client {before[2]:,} {growth[2]:+,}"
    )
    assert growth[0] == 0 and max(growth) < 3e6
