"""A real sshd on loopback, which has one account, `ada`, and reads none of this machine's files.

nss_wrapper gives it its own list of accounts. Started by root, it would want a system account and
a folder in /var, so there it runs in a user namespace as an ordinary user.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

from tests.support import servers

_PASSED_ON = "PYTHONPATH", "XDG_CACHE_HOME"
PASSWORD = "analytical-engine"
_HASH = "$5$tapewire$rIa.zgjPQeclrwxQ4wEmsXvdT8zFgYUU8TcqlRTimTB"  # as crypt(3) gives it


def _nss_wrapper(sshd):
    """Use the library beside conda-forge's sshd, or else have the loader find the system's."""
    beside = Path(sshd).parents[1] / "lib/libnss_wrapper.so"
    return str(beside) if beside.exists() else beside.name


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _configure_server(folder, home, port):
    variables = {"PATH": os.defpath, "TAPEWIRE_DEVICES": "cpu:0"}
    variables |= {x: os.environ[x] for x in _PASSED_ON if x in os.environ}
    (folder / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {folder}/host
        AuthorizedKeysFile {folder}/ada.pub
        PidFile none
        StrictModes no
        PasswordAuthentication yes
        KbdInteractiveAuthentication no
        PermitUserRC no
        AllowTcpForwarding local
        PermitOpen 127.0.0.1:{port}
        PerSourcePenalties no
        SetEnv {" ".join(f'"{name}={value}"' for name, value in variables.items())}
    """)
    # A login shell that prints something, as many users' startup files do.
    script(folder / "shell", 'echo Welcome; printf "no newline"; exec /bin/sh "$@"')
    uid, gid = (os.getuid(), os.getgid()) if os.getuid() else (1000, 1000)
    (folder / "passwd").write_text(f"ada:{_HASH}:{uid}:{gid}::{home}:{folder}/shell\n")
    (folder / "group").write_text(f"ada:x:{gid}:\n")


def _configure_client(folder, port):
    """Write `bin/ssh`, which is the real one with these files. Every name leads to loopback."""
    (folder / "known_hosts").write_text(f"box {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(f"""
        Host Box
            User ada
            RequestTTY force
            RemoteCommand tmux
        Host unknown-box
            HostKeyAlias unknown-box
        Host inner-box
            ProxyJump ada@gateway
        Host keyless-box
            PubkeyAuthentication no
            PasswordAuthentication yes
        Host *
            PasswordAuthentication no
            HostName 127.0.0.1
            Port {port}
            HostKeyAlias box
            IdentityFile {folder}/ada
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {folder}/known_hosts
            GlobalKnownHostsFile /dev/null
            StrictHostKeyChecking yes
    """)
    command = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    script(folder / "bin/ssh", f'exec {command} "$@"')


@contextlib.contextmanager
def running(folder):
    """Gives its `port`, ada's `home`, and the `PATH` on which `ssh Box` logs in as her."""
    sshd, home, port = shutil.which("sshd"), folder / "home", servers.unused_port()
    assert sshd, "these tests need sshd and nss_wrapper, which `make test-packaging` installs"
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/tapewire").symlink_to(servers.COMMAND)
    for key in ("host", "ada"):
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True)
    _configure_server(folder, home, port)
    _configure_client(folder, port)
    as_user = [] if os.getuid() else ["unshare", "--map-user=1000", "--map-group=1000"]
    accounts = [f"NSS_WRAPPER_{x.upper()}={folder / x}" for x in ("passwd", "group")]
    command = [*as_user, "env", f"LD_PRELOAD={_nss_wrapper(sshd)}", *accounts, sshd]
    log = folder / "sshd.log"
    with (
        log.open("w") as errors,
        subprocess.Popen([*command, "-Def", folder / "sshd_config"], stderr=errors) as process,
    ):
        try:
            servers.until(lambda: "listening" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
            yield SimpleNamespace(port=port, url=f"tcp://127.0.0.1:{port}", home=home, PATH=path)
        finally:
            process.kill()
