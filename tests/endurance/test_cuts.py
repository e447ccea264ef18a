import itertools
import random
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

import tapewire as tw
from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.rest import ok, tensor


def train(url, name, goes_on):
    """Uploads, a feed, a tape on the server, random numbers, reads and a checkpoint."""
    rng = np.random.default_rng(0)
    with tw.connect(url):
        weights = [tw.Variable(rng.normal(0, 0.1, x).astype("f4")) for x in [(64, 300), (300, 1)]]
        noise, losses = tw.random.Generator(1), []
        batches = tw.Feed(name, tw.TensorSpec((32, 64), "float32"), 4)

        @tw.function
        def loss_of(scale):
            x = batches.dequeue()
            hidden = np.tanh(x @ weights[0]) * (noise.random((32, 300)) > 0.1)
            return np.mean((hidden @ weights[1] - scale * x[:, :1]) ** 2)

        for lap in itertools.takewhile(goes_on, itertools.count()):
            filling = batches.fill(rng.standard_normal((10, 32, 64), "f4"), close=False)
            for _ in range(10):
                with tw.GradientTape() as tape:
                    losses.append(loss_of(rng.uniform(0.9, 1.1)))
                for w, slope in zip(weights, tape.gradient(losses[-1], weights), strict=True):
                    w -= 0.05 * slope
            assert filling.result() == 10
            weights[0].assign(weights[0].numpy() * 0.999)
            if lap % 10 == 0:
                tw.save(name, weights)
        return [x.tobytes() for x in tw.numpy([*weights, *losses])]


def test_training_through_cuts_ends_with_the_same_bits(server, name, size):
    cuts, rng = size(100, 1000), random.Random(0)
    with Proxy(server, lambda: rng.randrange(1, 200_000)) as proxy:
        found = train(proxy.url, name, lambda lap: proxy.cuts < cuts)
    steps = len(found) - 2
    assert found == train(server.url, f"{name}-calm", lambda lap: 10 * lap < steps)
    print(f"{proxy.cuts} cuts in {steps} steps")


def test_every_item_arrives_once_through_cuts_and_timeouts(size):
    each, timeouts, rng = size(1000, 25_000), Counter(), random.Random(0)
    spec = tw.TensorSpec((), "int64")

    def produce(feed, first):
        if first % (2 * each):
            return feed.fill(range(first, first + each)).result()
        for item in range(first, first + each):
            while True:
                try:
                    feed.enqueue(item, timeout=0.001)
                    break
                except tw.DeadlineExceeded:
                    timeouts[first] += 1
        return feed.fill([]).result()

    def consume(take):
        found = []
        while True:
            try:
                found += take().numpy().reshape(-1).tolist()
            except tw.DeadlineExceeded:
                timeouts[take] += 1
            except tw.FeedClosed:
                return found

    with (
        servers.in_process() as process,
        Proxy(process, lambda: rng.randrange(300, 40_000)) as proxy,
        ThreadPoolExecutor(8) as pool,
    ):
        sessions, feeds = zip(
            *[(tw.connect(proxy.url), tw.Feed("f", spec, 8, producers=4)) for _ in range(8)],
            strict=True,
        )
        takes = [
            lambda: feeds[4].dequeue(timeout=0.001),
            lambda: feeds[5].dequeue(timeout=0),
            lambda: feeds[6].dequeue_many(3, timeout=0.002, allow_partial=True),
            tw.function(lambda: feeds[7].dequeue(timeout=0.001) * 1),
        ]
        producers = [pool.submit(produce, feeds[i], i * each) for i in range(4)]
        shares = [*pool.map(consume, takes)]
        for producer in producers:
            producer.result()
        for session in sessions:
            session.close()
    assert sorted(itertools.chain(*shares)) == [*range(4 * each)]
    assert all(shares) and timeouts.total() and proxy.cuts > 10
    print(f"{4 * each} items, {proxy.cuts} cuts, {timeouts.total()} timeouts")


def test_a_post_that_is_repeated_after_a_cut_happens_once(server, http, name, size):
    def post(path, body=None):
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        while True:
            try:
                return ok(flaky.post(path, json=body, headers=headers))
            except httpx.TransportError:
                pass

    count, rng, x = size(150, 2000), random.Random(0), {"dtype": "int64", "shape": []}
    adder = {
        "format": 1,
        "name": "add",
        "inputs": [{"name": "total", **x}, {"name": "item", **x}],
        "nodes": [{"op": "add", "inputs": ["total", "item"], "outputs": ["new"]}],
        "outputs": ["new"],
        "updates": {"total": "new"},
    }
    ok(http.put(feed := f"/v1/feeds/{name}")), ok(http.put(f"/v1/variables/{name}", json=tensor(0)))
    inputs = {"total": {"variable": name}, "item": {"feed": name}}
    with Proxy(server, lambda: rng.randrange(1, 1500)) as proxy, servers.client(proxy) as flaky:
        call = f"/v1/functions/{post('/v1/functions', adder)['id']}/call?timeout_ms=5000"
        for i in range(1, count):
            for item in (1, -i):
                post(f"{feed}/enqueue", {"tensors": [tensor(item)]})
            assert post(call, {"inputs": inputs})["outputs"]["new"]["data"] == [i]
            assert post(f"{feed}/dequeue?timeout_ms=5000")["tensors"][0]["data"] == [-i]
    assert (ok(http.get(feed))["size"], proxy.cuts > count) == (0, True)
    print(f"{4 * count - 3} POSTs, {proxy.cuts} cuts")
