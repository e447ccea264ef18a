"""Tokens, of which only hashes are kept. The command line changes them under a running server."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from pathlib import Path
from typing import Literal, NamedTuple

from tapewire.errors import Conflict, InvalidValue, NotFound, quote
from tapewire_service.store.database import Database

Scope = Literal["call", "full", "admin"]
SCOPES: tuple[Scope, ...] = ("call", "full", "admin")  # each includes those before it
DEFAULT_NAMESPACE = "default"
_TABLE = """CREATE TABLE tokens (
    id INTEGER PRIMARY KEY, hash TEXT NOT NULL, name TEXT NOT NULL, namespace TEXT NOT NULL,
    scope TEXT NOT NULL, memory INTEGER, disk INTEGER, sessions INTEGER NOT NULL, seconds REAL,
    created REAL NOT NULL, revoked REAL)"""


class Limits(NamedTuple):
    """A token's quotas, with None for no limit. Bytes are counted over its whole namespace."""

    memory: int | None = None
    disk: int | None = None
    sessions: int = 1024
    seconds: float | None = None  # of one call


class Token(NamedTuple):
    id: int
    name: str
    namespace: str
    scope: Scope
    limits: Limits


OWNER = Token(0, "(owner)", DEFAULT_NAMESPACE, "admin", Limits())
"""Whoever has TAPEWIRE_TOKEN, or gets into a server that has no token. It is never revoked."""


def digest(secret: bytes) -> str:
    """Hash a token's secret. It has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class Tokens:
    """The token database. It has its own file, so that a check never waits for a checkpoint."""

    def __init__(self, directory: Path) -> None:
        self.database = Database(directory / "tokens.db", [lambda database: database.run(_TABLE)])
        self._version = None
        self._valid: dict[str, Token] | None = None

    def valid(self) -> dict[str, Token] | None:
        """Return the unrevoked tokens by digest, as of now, or None if there has never been one.

        So revoking every token does not open the server to everyone.
        """
        [(version,)] = self.database.run("PRAGMA data_version")
        if version != self._version:
            rows = self.database.run(
                "SELECT revoked, hash, id, name, namespace, scope, memory, disk, sessions, seconds "
                "FROM tokens ORDER BY name"
            )
            valid = {x[1]: Token._make((*x[2:6], Limits(*x[6:]))) for x in rows if x[0] is None}
            self._version, self._valid = version, valid if rows else None
        return self._valid

    def create(self, name: str, namespace: str, scope: Scope, limits: Limits) -> str:
        """Make a token, and return its secret, which is not stored."""
        for word in (name, namespace):
            if not re.fullmatch(r"\w[\w.@-]{0,63}", word):
                raise InvalidValue(
                    f"a name is up to 64 letters, digits and _.@-, not {quote(word)}"
                )
        secret = f"tw_{secrets.token_urlsafe(32)}"
        with self.database.transaction():
            if self._exists(name):
                raise Conflict(f"there is a token {quote(name)}; revoke it first")
            row = digest(secret.encode()), name, namespace, scope, *limits, time.time()
            self.database.run("INSERT INTO tokens VALUES (NULL,?,?,?,?,?,?,?,?,?,NULL)", *row)
        self._version = None
        return secret

    def revoke(self, name: str) -> None:
        with self.database.transaction():
            if not name.isprintable() or not self._exists(name):
                raise NotFound(f"there is no token {quote(name)}")
            self.database.run(
                "UPDATE tokens SET revoked = ? WHERE name = ? AND revoked IS NULL",
                time.time(),
                name,
            )
        self._version = None

    def _exists(self, name: str) -> bool:
        return bool(
            self.database.run("SELECT 1 FROM tokens WHERE name = ? AND revoked IS NULL", name)
        )

    def close(self) -> None:
        self.database.close()
