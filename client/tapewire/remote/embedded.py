"""The embedded server: one child process on loopback, shared by this process's sessions."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys

from tapewire import forks
from tapewire.errors import Unavailable


class Embedded:
    def __init__(self) -> None:
        self._lock = forks.lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._address = ("", "")

    def address(self) -> tuple[str, str]:
        """Its URL and token. It is started if it is not running."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._start()
            return self._address

    def _start(self) -> None:
        token = secrets.token_urlsafe(32)
        path = os.pathsep.join(entry for entry in sys.path[1:] if entry)
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tapewire_service"],  # -P: the user's files shadow nothing
            stdin=subprocess.PIPE,  # it ends when this closes
            stdout=subprocess.PIPE,
            bufsize=0,  # a buffer has a lock, which a fork could leave held
            env={**os.environ, "TAPEWIRE_TOKEN": token, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for the client to handle
        )
        assert process.stdout is not None
        try:
            line = process.stdout.readline().decode().strip()
            if not line.startswith("http://"):
                raise Unavailable(f"the embedded server did not start: {line or 'see above'}")
        except BaseException:
            self.stop()
            raise
        self._address = line, token

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def disown(self) -> None:
        """For a forked child, which must leave its parent's server alone."""
        if self._process is not None:
            self._process.returncode = 0  # so `stop` only closes the pipes
            self.stop()
