import base64
import io
import socket
import time
from urllib.parse import quote

import httpx
import numpy as np
import pytest

from tests.support.oracles import assert_same
from tests.support.rest import array, ok, refused, tensor
from tests.support.servers import until

NPY = {"Accept": "application/x-npy"}


def npy(x, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, x, **options)
    return file.getvalue()


@pytest.fixture
def url(held):
    return f"/v1/sessions/{held}/tensors/x"


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [
        ("float64", [4], ["NaN", "Infinity", "-Infinity", -0.0]),
        ("float32", [], [1234567.5]),
        ("int64", [2], [str(2**53 + 1), -(2**53)]),
        ("uint64", [1], [str(2**64 - 1)]),
        ("int32", [2, 0], []),
        ("bool", [1, 2], [True, False]),
    ],
)
def test_json_is_exact(http, url, dtype, shape, data):
    sent = {"dtype": dtype, "shape": shape, "data": data}
    ok(http.put(url, json=sent))
    assert repr(ok(http.get(url))) == repr(sent)


def test_nested_data_and_base64_are_accepted(http, url):
    x = np.arange(4, dtype="<i2").reshape(2, 2)
    for form in ({"data": x.tolist()}, {"base64": base64.b64encode(x.tobytes()).decode()}):
        ok(http.put(url, json={"dtype": "int16", "shape": [2, 2], **form}))
        assert_same(array(ok(http.get(url))), x)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6).reshape(2, 3).T,
        np.asfortranarray(np.arange(210_000.0).reshape(7, 300, 100)),
        np.arange(5, dtype=">f4"),
        np.zeros((0, 2), np.float16),
        np.array(True),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
@pytest.mark.parametrize("version", [(1, 0), (3, 0)])
def test_any_npy_streams_in_and_out(device_server, x, version):
    body, native = npy(x, version=version), x.astype(x.dtype.newbyteorder("="))
    with httpx.Client(base_url=device_server.url, trust_env=False) as http:
        url = f"/v1/sessions/{ok(http.post('/v1/sessions', json={'ttl_ms': 5000}))['id']}/tensors/x"
        ok(http.put(url, content=(body[i : i + 65_537] for i in range(0, len(body), 65_537))))
        assert_same(np.load(io.BytesIO(http.get(url, headers=NPY).content)), native, exact=True)
        assert_same(array(ok(http.get(url))), native, exact=True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (npy(np.ones(9))[:-1], "cut off"),
        (npy(np.ones(9))[:20], "cut off"),
        (npy(np.ones(9)) + b"!", "more came"),
        (npy(np.array([{}])), "pickle"),
        (npy(np.array(["a"])), "not supported"),
        (b'{"dtype": "int8", "shape": [2], "data": [1', "not JSON"),
        (b'{"dtype": "int8", "shape": [2], "data": [1]}', "does not fill"),
        (b'{"dtype": "int8", "shape": [1], "data": [300]}', "int8 cannot"),
        (b'{"dtype": "int8", "shape": [1], "data": [0.5]}', "0.5"),
        (b'{"dtype": "int8", "data": [[1], [2, 3]]}', "ragged"),
        (b'{"dtype": "int8", "shape": [2], "base64": "AA=="}', "takes 2 bytes"),
        (b"[1, 2]", "dtype"),
        (b"", "not JSON"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_body_is_explained_and_the_old_value_stays(http, url, body, words):
    ok(http.put(url, json=tensor([7])))
    refused(http.put(url, content=body), 400, words)
    assert ok(http.get(url))["data"] == [7]


def test_an_upload_that_is_dropped_halfway_leaves_nothing(http, held, url):
    body = npy(np.ones(100_000))

    def live_bytes():
        return ok(http.get(f"/v1/sessions/{held}"))["live_bytes"]

    with socket.create_connection((http.base_url.host, http.base_url.port)) as raw:
        raw.sendall(
            f"PUT {url} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            + body[:999]
        )
        until(live_bytes)
    until(lambda: not live_bytes())
    refused(http.get(url), 404, "no tensor 'x'")


def test_a_handle_is_any_text_but_the_servers_own(http, held):
    base = f"/v1/sessions/{held}/tensors"
    odd = "é/../ %41?#"
    assert ok(http.put(f"{base}/{quote(odd, '')}", json=tensor(1)))["handle"] == odd
    refused(http.put(f"{base}/_0", json=tensor(1)), 400, "server's")
    assert [x["handle"] for x in ok(http.get(base))["tensors"]] == [odd]
    ok(http.delete(f"{base}/{quote(odd, '')}"))
    assert ok(http.get(base))["tensors"] == []


def test_an_idle_session_expires(http):
    key = ok(http.post("/v1/sessions", json={"ttl_ms": 1}))["id"]
    time.sleep(0.02)
    refused(http.post(f"/v1/sessions/{key}/keepalive"), 404, "expired")
