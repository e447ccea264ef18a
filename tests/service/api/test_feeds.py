import httpx
import pytest

import tapewire as tw
from tests.support.rest import ok, refused, tensor
from tests.support.servers import until


@pytest.fixture
def feed(http, name):
    url = f"/v1/feeds/{name}"
    ok(http.put(url, json={"capacity": 2, "spec": [{"dtype": "float32", "shape": [None, 3]}]}))
    return url


def put(http, feed, value, query=""):
    return http.post(f"{feed}/enqueue{query}", json={"tensors": [[[value] * 3]]})


def test_backpressure_timeouts_close_and_drain(http, feed):
    assert refused(http.post(f"{feed}/dequeue?timeout_ms=5"), 408)["code"] == "deadline_exceeded"
    ok(put(http, feed, 1)), ok(put(http, feed, 2))
    refused(put(http, feed, 3, "?timeout_ms=5"), 408, "room")
    ok(http.post(f"{feed}/close"))
    assert refused(put(http, feed, 4), 409)["code"] == "feed_closed"
    assert [ok(http.post(f"{feed}/dequeue"))["tensors"][0]["data"][0] for _ in "12"] == [1, 2]
    refused(http.post(f"{feed}/dequeue"), 409, "drained")


def test_bad_requests(http, feed):
    refused(http.put(feed, json={"capacity": 3}), 409, "capacity 2, not 3")
    refused(http.put(feed, json={"capasity": 3}), 400, "capasity")
    refused(http.post(f"{feed}/enqueue", json={"tensors": [tensor([1])]}), 400, "float32")
    refused(http.post(f"{feed}/dequeue?timeout_ms=-1"), 400, "timeout_ms")
    refused(http.post(f"{feed}/dequeue?count=0"), 400)
    refused(http.post("/v1/feeds/nope/dequeue"), 404)


def test_a_consumer_that_leaves_takes_nothing(http, feed):
    with pytest.raises(httpx.ReadTimeout):
        http.post(f"{feed}/dequeue", timeout=0.2)
    until(lambda: not ok(http.get(feed))["waiting"])
    assert ok(put(http, feed, 7))["size"] == 1


def test_a_call_takes_from_one_feed_and_adds_to_another(http, session, layer, feed, name):
    results = tw.Feed(f"{name}-out")
    body = {
        "inputs": {"x": {"feed": name}, "w": [[0, 0]] * 3},
        "enqueue": [{"feed": results.name, "outputs": ["y"]}],
    }
    refused(http.post(f"{layer}/call?timeout_ms=5", json=body), 408)
    tw.Feed.open(name).enqueue([[1, 2, 3]])
    ok(http.post(f"{layer}/call", json=body))
    assert (results.dequeue().tolist(), results.size()) == ([[0, 0]], 0)


def test_the_last_producer_to_finish_closes_it(http, name):
    url = f"/v1/feeds/{name}"
    ok(http.put(url, json={"producers": 2}))
    assert [ok(http.post(f"{url}/finish"))["closed"] for _ in "12"] == [False, True]
