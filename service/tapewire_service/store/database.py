"""An SQLite file with a format version, whose commits outlast a power cut."""

from __future__ import annotations

import errno
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tapewire.errors import ResourceExhausted, Unavailable

STATE_FILE = "state.db"
"""The database of a data directory that holds all but its tokens."""


@contextmanager
def disk_errors() -> Iterator[None]:
    """Turn OS and SQLite errors into ones for a client, which give the reason but no path."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        codes = getattr(error, "errno", None), getattr(error, "sqlite_errorname", None)
        reason = getattr(error, "strerror", None) or error
        if {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL"}.intersection(codes):
            raise ResourceExhausted(f"the server's disk is full: {reason}") from error
        raise Unavailable(f"the server cannot use its data directory: {reason}") from error


class Database:
    """An SQLite database that is opened, or created, on first use.

    Threads and processes may share it. Each of the `formats` is a migration from one version to the
    next, and the first starts from an empty file.
    """

    def __init__(self, path: Path, formats: Sequence[Callable[[Database], object]]) -> None:
        self._path, self._formats = path, formats
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._connection = sqlite3.connect(
                self._path, timeout=30, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise
        return self._connection

    def _prepare(self) -> None:
        """Set up a new connection, and migrate the file to the latest format."""
        [(version,)] = self.run("PRAGMA user_version")
        if version > (latest := len(self._formats)):
            raise Unavailable(
                f"the data directory has format {version}, and this version of Tapewire reads "
                f"format {latest}; upgrade it"
            )
        # The journal keeps its room, so that a full disk does not stop a deletion.
        self.run("PRAGMA journal_mode = PERSIST")
        self.run("PRAGMA journal_size_limit = 1048576")
        self.run("PRAGMA synchronous = FULL")
        self.run("PRAGMA fullfsync = ON")
        if version < latest:
            with self.transaction():
                # Read it again, as another process may have migrated the file first.
                [(version,)] = self.run("PRAGMA user_version")
                for migrate in self._formats[version:]:
                    migrate(self)
                self.run(f"PRAGMA user_version = {latest}")

    def close_if_removed(self) -> None:
        """Close the connection if the file has been deleted, so that the next use recreates it."""
        with self._lock:
            if self._connection and not self._connection.in_transaction and not self._path.exists():
                self.close()

    def exists(self) -> bool:
        return self._connection is not None or self._path.exists()

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._lock, disk_errors():
            return self._connect().execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block as one write transaction, with the lock held. It rolls back on an error."""
        with self._lock, disk_errors(), self._connect():
            self.run("BEGIN IMMEDIATE")
            yield

    def check(self) -> None:
        """Raises if the file is there and cannot be used."""
        if self._path.exists() and self.run("PRAGMA quick_check") != [("ok",)]:
            raise Unavailable(f"{self._path.name} has been damaged")

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
