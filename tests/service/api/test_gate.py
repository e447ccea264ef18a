"""What keeps web pages, eavesdroppers and odd names out."""

import os
import ssl
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import tapewire as tw
from tapewire.wire import frames
from tests.support import accounts, servers
from tests.support.rest import ok, refused, tensor


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.example:8470"},
        {"Host": "127.0.0.1.example"},
        {"Origin": "https://page.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_web_page_cannot_use_a_server_without_a_token(http, headers):
    for reply in (
        http.get("/v1/feeds", headers=headers),
        http.post("/v1/sessions", headers=headers),
    ):
        refused(reply, 403)
        assert "access-control-allow-origin" not in reply.headers


def test_nor_its_stream(server, http):
    url = server.url.replace("http", "ws") + "/v1/stream"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, subprotocols=[frames.PROTOCOL], origin="https://page.example", proxy=None)
    ok(http.get("/v1/feeds", headers={"Origin": server.url, "Sec-Fetch-Site": "same-origin"}))


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"]
)
def test_a_proxy_cannot_reach_a_server_without_a_token(server, http, header):
    refused(http.get("/v1/feeds", headers={header: "1"}), 403, "proxy")
    url = server.url.replace("http", "ws") + "/v1/stream"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, subprotocols=[frames.PROTOCOL], additional_headers={header: "1"}, proxy=None)


def test_nor_can_an_older_nginx_with_its_defaults_until_there_is_a_token():
    def status(token):
        with servers.raw_connection(server) as link:
            link.sendall(
                f"GET /v1/feeds HTTP/1.0\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
                f"Authorization: Bearer {token}\r\n\r\n".encode()
            )
            return int(link.recv(4096).split()[1])

    with servers.in_thread() as server:
        assert status("") == 403
        assert status(servers.create_token(server.directory, "ada")) == 200


@accounts.as_root
def test_another_user_gets_only_the_probes_until_there_is_a_token():
    def status(path, *headers):
        with servers.raw_connection(server) as link:
            os.fchown(link.fileno(), accounts.NOBODY, -1)
            link.sendall("\r\n".join([f"GET {path} HTTP/1.1", *headers, "\r\n"]).encode())
            return int(link.recv(4096).split()[1])

    upgrade = "Connection: upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"
    upgrade += f"Sec-WebSocket-Key: {'A' * 22}==", f"Sec-WebSocket-Protocol: {frames.PROTOCOL}"
    with servers.in_thread() as server:
        assert [status(x) for x in ("/v1/feeds", "/metrics", "/healthz")] == [403, 403, 200]
        assert status("/v1/stream", *upgrade) == 403
        token = f"Authorization: Bearer {servers.create_token(server.directory, 'ada')}"
        assert (status("/v1/feeds", token), status("/v1/stream", token, *upgrade)) == (200, 101)


def test_a_link_on_another_site_opens_the_dashboard_and_nothing_else(http):
    followed = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert "<title>" in http.get("/", headers=followed).text
    refused(http.get("/v1/feeds", headers=followed), 403)


@pytest.mark.exhaustive
def test_the_first_token_closes_an_open_server_for_good():
    with servers.in_thread() as server, servers.client(server) as http:
        ok(http.get("/v1/feeds"))
        token = servers.create_token(server.directory, "ada")
        refused(http.get("/v1/feeds"), 401)
        ok(http.get("/v1/feeds", headers={"Authorization": f"Bearer {token}", "Host": "gpu-box"}))
        servers.tapewire("token", "revoke", "ada", "--data-dir", server.directory)
        refused(http.get("/v1/feeds"), 401)


@pytest.mark.exhaustive
def test_tls_by_flags(certificate, monkeypatch):
    with servers.in_process("--tls-cert", certificate) as process:
        x, trust = np.arange(3_000_000.0), ssl.create_default_context()
        with tw.connect(process.url):
            np.testing.assert_array_equal((tw.asarray(x) + 1).numpy(), x + 1)
        assert process.url.startswith("https:")
        ok(httpx.get(f"{process.url}/readyz", verify=trust, trust_env=False))
        assert servers.tapewire("status", "--url", process.url).returncode == 0
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(tw.Unavailable, match="certificate"):
            tw.connect(process.url)


def test_no_name_becomes_a_path(tmp_path):
    names = [
        "../../x",
        "/etc/x",
        "a/../b",
        "C:\\x",
        "state.db",
        "'); DROP TABLE checkpoints;--",
        "%2e",
    ]
    with servers.in_thread(data_dir=tmp_path / "a/b") as server, servers.client(server) as http:
        for i, name in enumerate(names):
            at = f"/v1/checkpoints/{quote(name, safe='')}"
            assert ok(http.post(f"{at}/save", json={"tensors": {name: tensor(i)}}))["name"] == name
        with tw.connect(server.url):
            assert [int(tw.load(name)[name]) for name in names] == [*range(len(names))]
    files = [*tmp_path.rglob("*.safetensors")]
    assert len(files) == len(names)
    assert all(x.parent == tmp_path / "a/b/tensors" and int(x.stem, 16) for x in files)
