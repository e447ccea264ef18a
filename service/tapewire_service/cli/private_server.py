"""Finding, starting and stopping this user's private server, on this machine."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout

from tapewire import platforms
from tapewire.errors import Unavailable
from tapewire_service.private_socket import PrivateSocket, Record
from tapewire_service.settings import LOCK_FILE

_POLL = 0.05  # seconds
_STARTING = 540  # seconds for a server to test its cards and load its state
_STOPPING = 540  # seconds for a server to save its state
_LOG_BYTES = 16 << 20  # past which a start sets the log aside


class PrivateServer:
    """The private server of a data directory, whether or not it is running."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._socket = directory, PrivateSocket(directory)
        self._log = self._socket.folder / "server.log"
        self._turn = FileLock(self._socket.folder / "starting.lock")
        """Held for a whole start or stop, so that clients that come at once get one server."""

    def _connect(self) -> tuple[socket.socket, Record] | None:
        """Connect to the server, once it is ready. Return None if none is running or starting."""
        deadline = time.monotonic() + _STARTING
        while link := self._socket.connect():
            with link:  # one for the whole wait, since connecting blocks once the backlog is full
                while not (record := self._socket.record()):
                    if time.monotonic() > deadline:
                        raise Unavailable(
                            f"your private server is still starting after {_STARTING:g} s; see "
                            f"{self._log}, and kill `tapewire serve --private` if it is stuck"
                        )
                    if select.select([link], [], [], _POLL)[0]:  # the server has ended
                        break
                else:
                    return link.dup(), record
        return None

    def find(self) -> tuple[socket.socket, Record]:
        if found := self._connect():
            return found
        raise Unavailable("your private server is not running; `tw.connect` starts it")

    def find_or_start(self) -> tuple[socket.socket, Record]:
        with self._turn:
            return self._connect() or self._start()

    def _start(self) -> tuple[socket.socket, Record]:
        """Start a server that outlasts this login, and connect to it."""
        if (last := self._socket.record()) and platforms.is_running(last.pid):
            self._await_exit(last)  # it has closed its socket, and is saving its state
        if self._log.exists() and self._log.stat().st_size > _LOG_BYTES:
            self._log.replace(self._log.with_suffix(".old.log"))
        with self._log.open("ab") as log:
            offset = log.tell()
            process = subprocess.Popen(
                [sys.executable, sys.argv[0], "serve", "--private"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        while True:
            has_ended = process.poll() is not None  # another may have won, so look once more
            if found := self._connect():
                return found
            if has_ended:
                lines = self._log.read_bytes()[offset:].decode(errors="replace").splitlines()
                reason = lines[-1] if lines else f"it ended with status {process.returncode}"
                reason = reason.removeprefix("Error: ")
                raise Unavailable(f"the server did not start: {reason} (its log is {self._log})")
            time.sleep(_POLL)

    def _await_exit(self, record: Record) -> None:
        try:
            FileLock(self._directory / LOCK_FILE).acquire(_STOPPING).lock.release()
        except Timeout:
            raise Unavailable(f"the server, process {record.pid}, is still stopping") from None

    def stop(self) -> None:
        """Stop the server, and return once it has saved its state and gone."""
        with self._turn:
            if not (found := self._connect()):
                raise Unavailable("your private server is not running")
            link, record = found
            link.close()
            os.kill(record.pid, signal.SIGTERM)
            self._await_exit(record)
            if self._socket.record() == record:
                raise Unavailable(
                    f"the server has stopped, but may not have saved everything; see {self._log}"
                )
