"""ssh:// URLs, through the real ssh and a real sshd."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import numpy as np
import pytest
from filelock import FileLock

import tapewire as tw
from tapewire.remote import ssh_dial
from tapewire.ssh import login
from tapewire_service.private_socket import PrivateSocket
from tapewire_service.settings import LOCK_FILE
from tests.support import cli, servers, sshd
from tests.support.proxy import Proxy

pytestmark = pytest.mark.packaging
URL = "ssh://Box"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with (
        sshd.running(tmp_path_factory.mktemp("sshd")) as box,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PATH", box.PATH)
        box.data = box.home / ".local/share/tapewire"
        box.private = PrivateSocket(box.data)
        try:
            yield box
        finally:
            stop(box)


def stop(box):
    if link := box.private.connect():
        link.close()
        assert "stopped" in cli.run("ssh", "stop", TAPEWIRE_DATA_DIR=str(box.data))


def listening_ports(pid):
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    tables = [x.read_text().splitlines()[1:] for x in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return [x[1] for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in held]


def test_clients_that_start_at_once_get_one_server_which_is_private(box, name, monkeypatch):
    stop(box)
    monkeypatch.setenv("TAPEWIRE_TOKEN", "for-another-server")
    log = box.private.folder / "server.log"
    log.write_text("")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(tw.connect, [URL, f"ssh://ada@other:{box.port}"])
    with first, second:
        tw.Variable(np.arange(3.0), name=name).numpy()
        assert name in first.list("variables") and name in second.list("variables")
    assert log.read_text().count("Serving on") == 1 and "another server" not in log.read_text()
    assert listening_ports(box.private.record().pid) == []
    assert box.private.folder.stat().st_mode & 0o777 == 0o700


def test_a_session_goes_on_after_cuts_and_ends_with_its_server(box):
    data = np.random.default_rng(0).standard_normal(500_000)
    budgets = iter([1_500_000, 5_000_000])  # one cut is in the upload, and one in the download
    with (
        Proxy(box, lambda: next(budgets, 2**62)) as proxy,
        tw.connect(proxy.url.replace("http://127.0.0.1", URL)) as session,
    ):
        total = tw.Variable(data)
        total.assign(total + total)
        np.testing.assert_array_equal(total.numpy(), 2 * data)
        assert proxy.cuts == 2
        os.kill(box.private.record().pid, signal.SIGKILL)
        with pytest.raises(tw.SessionLost, match="private server is not running"):
            session.sync()
    assert box.private.connect() is None  # reconnecting has not started another


def test_a_job_outlasts_its_client_and_a_stop(box, name):
    code = f"""if True:
        import os, signal, time
        import numpy as np, tapewire as tw
        os.setpgid(0, 0)
        session = tw.connect()
        first = session._channel._socket
        try:
            os.killpg(0, signal.SIGINT)  # as a terminal does at Ctrl-C
            time.sleep(30)
        except KeyboardInterrupt:
            pass
        count = tw.Variable(np.zeros(()))
        def step():
            count.assign(count + 1)
        tw.submit({name!r}, step)
        print(session._channel._socket is first)
    """
    done = servers.run_python(code, TAPEWIRE_URL=URL)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
    (seen,) = json.loads(cli.run("jobs", "--url", URL, "--json"))["jobs"]
    assert (seen["name"], seen["status"]) == (name, "running")
    assert "has stopped" in cli.run("ssh", "stop", "--url", URL)
    assert box.private.connect() is None
    with tw.connect(URL):
        job = tw.Job.open(name)
        resumed = job.step
        assert resumed >= seen["step"]
        servers.until(lambda: job.step > resumed)
        job.delete()


def test_a_login_while_the_server_is_saving_waits_and_starts_the_next(box):
    stop(box)
    with FileLock(box.data / LOCK_FILE) as held, ThreadPoolExecutor() as pool:
        box.private.announce("old")  # this process stands for a server that has closed its socket
        attempt = pool.submit(tw.connect, URL)
        assert not wait([attempt], 6).done
        held.release()
        attempt.result().close()


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_server_that_stops_during_the_first_login_is_started_again(box, monkeypatch, is_gone):
    def log_in_and_stop(*arguments):
        monkeypatch.setattr(ssh_dial, "log_in", login.log_in)
        found, log = login.log_in(*arguments), box.private.folder / "server.log"
        stops = log.read_text().count("Stopping")
        os.kill(box.private.record().pid, signal.SIGTERM)
        servers.until(lambda: log.read_text().count("Stopping") > stops)
        servers.until(lambda: not is_gone or box.private.record() is None)
        return found

    monkeypatch.setattr(ssh_dial, "log_in", log_in_and_stop)
    with tw.connect(URL):
        assert int(tw.asarray(2) + 3) == 5


def test_a_jump_host_carries_a_session_and_its_reconnection(box):
    with tw.connect("ssh://ada@inner-box") as session:
        tw.wait(held := tw.asarray(np.arange(1000)))
        session._channel._socket.shutdown(socket.SHUT_RDWR)
        np.testing.assert_array_equal((held + 1).numpy(), np.arange(1, 1001))


def test_the_first_login_may_ask_for_a_password(box, monkeypatch, tmp_path):
    sshd.script(tmp_path / "ask", f"echo {sshd.PASSWORD}")
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "ask"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    with tw.connect("ssh://ada@keyless-box"):
        assert int(tw.asarray(2) + 3) == 5
    assert "`ssh-add`" in cli.run("ssh", "dashboard", "--url", "ssh://ada@keyless-box", status=2)


def test_the_pipes_that_windows_needs_carry_a_session(box, monkeypatch):
    monkeypatch.setattr(login, "_IS_WINDOWS", True)
    data = np.arange(300_000.0)
    with tw.connect(f"{URL}/~/.local/bin/tapewire"):
        np.testing.assert_array_equal(tw.asarray(data).numpy(), data)


def test_the_dashboard_is_offered_here_behind_the_token(box):
    if link := box.private.connect():
        link.close()
    else:
        tw.connect(URL).close()
    command = [servers.COMMAND, "ssh", "dashboard", "--url", URL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, token = process.stdout.readline().split()[1], process.stdout.readline().strip()
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as browser:
                assert "<title>Tapewire" in browser.get("/").text
                assert browser.get("/v1/status").status_code == 401
                reply = browser.get("/v1/status", headers={"Authorization": f"Bearer {token}"})
                assert reply.json()["token"]["scope"] == "admin"
        finally:
            process.kill()


def test_a_token_that_is_passed_is_used_in_place_of_the_admins(box, name):
    token = servers.create_token(box.data, name, memory=1000)
    with tw.connect(URL, token=token), pytest.raises(tw.ResourceExhausted):
        tw.asarray(np.zeros(1000)).numpy()


def test_a_server_that_cannot_start_says_why(box):
    command = f'TAPEWIRE_DATA_DIR=~/other TAPEWIRE_DEVICES=tpu exec {servers.COMMAND} "$@"'
    sshd.script(box.home / "misconfigured", command)
    with pytest.raises(tw.Unavailable, match=r"did not start: .*tpu.*other/private/server\.log"):
        tw.connect(f"{URL}/~/misconfigured")


def test_a_failed_login_says_why(box):
    with pytest.raises(tw.Unauthenticated, match=r"(?s)refused.*`ssh -l ben Box`.*Permission den"):
        tw.connect("ssh://ben@Box")
    assert "`ssh-add`" in cli.run("ssh", "dashboard", "--url", "ssh://ben@Box", status=2)
    with pytest.raises(tw.Unauthenticated, match="does not trust that machine's host key"):
        tw.connect("ssh://ada@unknown-box")
    with (
        Proxy(box) as proxy,
        pytest.raises(tw.Unavailable, match=r"(?s)could not reach that machine.*(closed|reset)"),
    ):
        proxy.is_open = False
        tw.connect(proxy.url.replace("http://127.0.0.1", URL))


def test_a_missing_or_old_tapewire_is_named_with_the_remedy(box):
    command = box.home / ".local/bin/tapewire"
    command.unlink()
    try:
        with pytest.raises(tw.Unavailable, match=r"not on the PATH.*ssh://Box/~/venv/bin/tapewire"):
            tw.connect(URL)
    finally:
        command.symlink_to(servers.COMMAND)
    old = "import typer; app = typer.Typer(); app.callback()(lambda: 0); app()"
    sshd.script(box.home / "old", f'exec {sys.executable} -c "{old}" "$@"')
    with pytest.raises(tw.Unavailable, match=r"too old for ssh:// URLs; upgrade"):
        tw.connect(f"{URL}/~/old")
