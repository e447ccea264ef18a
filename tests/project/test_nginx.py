"""A real nginx on loopback, with deploy/nginx.conf and with that file's lines left out."""

import contextlib
import grp
import os
import pwd
import re
import signal
import socket
import ssl
import subprocess
import time
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import tapewire as tw
from tests.support import accounts, servers
from tests.support.cli import run
from tests.support.proxy import Proxy
from tests.support.rest import ok, refused

pytestmark = pytest.mark.packaging
TOKEN = "secret"
_MAIN = """
daemon off; pid nginx.pid; error_log stderr crit;
events {}
http {
    access_log off;
    client_body_temp_path t1; proxy_temp_path t2;
    fastcgi_temp_path t3; uwsgi_temp_path t4; scgi_temp_path t5;
    include site.conf;
}
"""


@pytest.fixture(scope="module")
def behind():
    with servers.in_thread(devices="cpu:0", token=TOKEN) as server:
        yield server


@pytest.fixture
def nginx(tmp_path, certificate):
    """Start nginx before a server, after replacing a pattern in the file, and give its URL."""

    def is_listening(port):
        with socket.socket() as link:
            return link.connect_ex(("127.0.0.1", port)) == 0

    def start(server, pattern="^$", replacement="", uid=None):
        port, text = servers.unused_port(), (servers.ROOT / "deploy/nginx.conf").read_text()
        for old, new in [
            ("listen 443", f"listen 127.0.0.1:{port}"),
            ("127.0.0.1:8470", server.url.removeprefix("http://")),
            (r"/etc/ssl/\S+pem", str(certificate)),
            (pattern, replacement),
        ]:
            text, count = re.subn(old, new, text, flags=re.M)
            assert count, old
        (tmp_path / "site.conf").write_text(text)
        account = pwd.getpwuid(uid or os.getuid())
        user = f"user {account.pw_name} {grp.getgrgid(account.pw_gid).gr_name};"
        (tmp_path / "nginx.conf").write_text(user + _MAIN)
        command = ["nginx", "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.terminate)  # which ends its worker too
        servers.until(lambda: process.poll() is not None or is_listening(port))
        assert process.poll() is None
        return f"https://127.0.0.1:{port}"

    with contextlib.ExitStack() as stack:
        yield start


def test_the_sdk_the_cli_and_large_bodies_pass(nginx, behind, name):
    url, x = nginx(behind), np.arange(1_000_000.0)
    with Proxy(SimpleNamespace(url=url)) as network:
        with tw.connect(network.url.replace("http", "https"), token=TOKEN):
            tw.wait(held := tw.Variable(x, name=name))
            network.cut()
            np.testing.assert_array_equal(held.numpy(), x)
        assert "cpu:0" in run("status", "--url", url, TAPEWIRE_TOKEN=TOKEN)
    options = {"verify": ssl.create_default_context(), "trust_env": False, "timeout": 60}
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, **options
    ) as http:
        assert "<title>" in http.get("/").text
        ok(http.post("/v1/sessions", content=b"{}" + b" " * 2_000_000))


def test_a_server_without_a_token_refuses_it(nginx, server):
    with pytest.raises(tw.Error, match="token create"):
        tw.connect(nginx(server))


@accounts.as_root
def test_and_refuses_a_bare_proxy_pass_which_shows_no_sign_of_a_proxy(nginx, server):
    bare = f"location / {{ proxy_pass {server.url}; }}"
    url = nginx(server, r"location / \{[^}]*\}", bare, uid=accounts.NOBODY)
    reply = httpx.get(f"{url}/v1/feeds", verify=ssl.create_default_context(), trust_env=False)
    refused(reply, 403, "only to the user who runs it")


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (r"proxy_set_header Upgrade.*", "", r"needs: proxy_set_header Upgrade \$http_upgrade;"),
        (r"proxy_set_header Connection.*", "", "needs: proxy_set_header Connection upgrade;$"),
        (
            r"proxy_http_version.*\n.*\n.*",
            "proxy_http_version 1.0;",
            "needs: proxy_http_version 1.1; .* Upgrade .* Connection",
        ),
        (r"proxy_buffering off", "proxy_set_header Authorization ''", "Authorization.*must pass"),
        (r"proxy_buffering off", "proxy_set_header Sec-WebSocket-Protocol ''", "Protocol.*pass"),
        (r"http://tapewire;", "http://tapewire/elsewhere/;", "location and proxy_pass"),
        (r"proxy_buffering off", "return 301 https://gpu-box.test", "redirects to .*gpu-box"),
    ],
)
def test_the_error_names_what_a_configuration_lacks(nginx, behind, pattern, replacement, words):
    with pytest.raises(tw.Error, match=words):
        tw.connect(nginx(behind, pattern, replacement), token=TOKEN)


def test_a_server_that_is_down_and_a_url_without_tls_are_named(nginx):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = nginx(SimpleNamespace(url=f"http://127.0.0.1:{closed.getsockname()[1]}"))
        for given, words in [(url, "cannot reach"), (url.replace("https", "http"), "https://")]:
            with pytest.raises(tw.Unavailable, match=f"answered HTTP.*{words}"):
                tw.connect(given, token=TOKEN)
            assert words in run("status", "--url", given, status=2)


def test_a_session_cannot_resume_without_its_header(nginx, behind):
    url = nginx(behind, "proxy_buffering off", "proxy_set_header Tapewire-Session ''")
    with (
        Proxy(SimpleNamespace(url=url)) as network,
        tw.connect(network.url.replace("http", "https"), token=TOKEN),
    ):
        tw.wait(held := tw.asarray(np.arange(1000)))
        network.cut()
        with pytest.raises(tw.SessionLost, match="header Tapewire-Session"):
            held.numpy()


_PAUSED = """
import numpy as np, tapewire as tw
tw.wait(x := tw.asarray(np.arange(1000)))
print("ready", flush=True)
input()
print(x.numpy().sum())
"""


def test_a_paused_client_outlasts_the_proxys_timeout(nginx):
    with servers.in_thread(devices="cpu:0", token=TOKEN, lease=2) as server:
        url = nginx(server, "proxy_read_timeout 1d", "proxy_read_timeout 5s")
        with servers.start_python(_PAUSED, TAPEWIRE_URL=url, TAPEWIRE_TOKEN=TOKEN) as client:
            assert client.stdout.readline() == "ready\n"
            client.send_signal(signal.SIGSTOP)
            time.sleep(8)  # past the timeout, and then the lease
            client.send_signal(signal.SIGCONT)
            assert client.communicate("\n", 30) == ("499500\n", "")
