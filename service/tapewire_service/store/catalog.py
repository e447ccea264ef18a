"""What each namespace has on disk. One transaction makes each change, so it is whole or absent."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tapewire.errors import Error, NotFound, ResourceExhausted, Unavailable, quote
from tapewire.ir.limits import running
from tapewire_service.store import files
from tapewire_service.store.database import Database, disk_errors
from tapewire_service.store.files import Draft, Stored

_FILE = "file TEXT NOT NULL, size INTEGER NOT NULL, checksum INTEGER NOT NULL"
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS functions (namespace TEXT NOT NULL, id TEXT NOT NULL,
        size INTEGER NOT NULL, summary TEXT NOT NULL, definition TEXT NOT NULL,
        PRIMARY KEY (namespace, id))""",
    f"""CREATE TABLE IF NOT EXISTS checkpoints (namespace TEXT NOT NULL, name TEXT NOT NULL,
        {_FILE}, saved REAL NOT NULL, PRIMARY KEY (namespace, name))""",
    f"""CREATE TABLE IF NOT EXISTS handovers (namespace TEXT PRIMARY KEY,
        {_FILE}, manifest TEXT NOT NULL)""",
    "CREATE TABLE IF NOT EXISTS unfinished_runs (started REAL NOT NULL)",
)
_OVERHEAD = 4096  # what each def or file counts for, beyond its bytes
_CHECKPOINT = "FROM checkpoints WHERE namespace = ? AND name = ?"
_FUNCTION = "FROM functions WHERE namespace = ? AND id = ?"


class Catalog:
    def __init__(self, directory: Path) -> None:
        self.database = Database(directory / "state.db", _SCHEMA)
        self.folder = directory / "tensors"

    def sweep(self, age: float) -> None:
        rows = self.database.run("SELECT file FROM checkpoints UNION SELECT file FROM handovers")
        files.sweep(self.folder, {file for (file,) in rows}, age)

    def namespaces(self) -> list[str]:
        union = "SELECT namespace FROM checkpoints UNION SELECT namespace FROM functions"
        return [name for (name,) in self.database.run(union)]

    def open(self, stored: Stored, label: str) -> BinaryIO:
        with disk_errors():
            try:
                return (self.folder / stored.file).open("rb")
            except FileNotFoundError:
                raise Unavailable(f"the file of {label} is missing on the server") from None

    def handovers(self) -> list[tuple[str, Stored, Any]]:
        """What the last server left for the next, by namespace."""
        rows = self.database.run("SELECT namespace, file, size, checksum, manifest FROM handovers")
        return [(row[0], Stored(*row[1:4]), json.loads(row[4])) for row in rows]

    def hand_over(self, namespace: str, draft: Draft, manifest: object) -> None:
        row = namespace, *draft.finish(), json.dumps(manifest)
        self.database.run("INSERT INTO handovers VALUES (?,?,?,?,?)", *row)
        draft.is_kept = True

    def begin_run(self) -> bool:
        """Forget the handovers, which will go stale. Returns whether the last run ended well."""
        with self.database.transaction():
            unfinished = self.database.run("SELECT 1 FROM unfinished_runs")
            self.database.run("DELETE FROM handovers")
            self.database.run("INSERT INTO unfinished_runs VALUES (?)", time.time())
        self.sweep(0)
        return not unfinished

    def end_run(self) -> None:
        self.database.run("DELETE FROM unfinished_runs")


class Shelf:
    """One namespace's part. `limit` is a token's quota of bytes."""

    def __init__(self, catalog: Catalog, namespace: str) -> None:
        self._catalog, self._database, self._namespace = catalog, catalog.database, namespace
        self._lock = threading.Lock()
        self._growth: dict[object, int] = {}  # what each write in progress will add
        self._replacing: dict[object, str] = {}

    def _run(self, statement: str, *values: object) -> list[Any]:
        return self._database.run(statement, self._namespace, *values)

    def used_bytes(self) -> int:
        total = f"SELECT coalesce(sum(size + {_OVERHEAD}), 0) FROM {{}} WHERE namespace = ?"
        return sum(self._run(total.format(table))[0][0] for table in ("functions", "checkpoints"))

    def _admit(self, key: object, freed: int, limit: int | None, size: int) -> None:
        growth = max(size + _OVERHEAD - freed, 0)
        if limit is not None and growth > self._growth.get(key, 0):
            with self._lock:
                used = self.used_bytes() + sum(x for k, x in self._growth.items() if k is not key)
                if used + growth > limit:
                    raise ResourceExhausted(
                        f"this needs {growth:,} bytes more on disk, and the token's quota of "
                        f"{limit:,} has {max(limit - used, 0):,} left; delete a checkpoint or a def"
                    )
                self._growth[key] = growth

    @contextmanager
    def _growing(self) -> Iterator[object]:
        try:
            yield (key := object())
        finally:
            with self._lock:
                self._growth.pop(key, None)
                self._replacing.pop(key, None)

    def put_function(self, id_: str, text: str, summary: object, limit: int | None) -> None:
        if not self._run(f"SELECT 1 {_FUNCTION}", id_):
            with self._growing() as key:
                self._admit(key, 0, limit, len(text))
                row = id_, len(text), json.dumps(summary), text
                self._run("INSERT OR IGNORE INTO functions VALUES (?,?,?,?,?)", *row)

    def function(self, id_: str) -> str | None:
        return next((text for (text,) in self._run(f"SELECT definition {_FUNCTION}", id_)), None)

    def functions(self) -> dict[str, Any]:
        rows = self._run("SELECT id, summary FROM functions WHERE namespace = ?")
        return {id_: json.loads(summary) for id_, summary in rows}

    def delete_function(self, id_: str) -> bool:
        with self._database.transaction():
            found = self._run(f"SELECT 1 {_FUNCTION}", id_)
            self._run(f"DELETE {_FUNCTION}", id_)
        return bool(found)

    def _find(self, name: str) -> Stored | None:
        rows = self._run(f"SELECT file, size, checksum {_CHECKPOINT}", name)
        return Stored(*rows[0]) if rows else None

    def _require(self, name: str) -> Stored:
        if (stored := self._find(name)) is None:
            raise NotFound(f"there is no checkpoint {quote(name)}")
        return stored

    @contextmanager
    def draft(self, name: str, limit: int | None) -> Iterator[Draft]:
        """The checkpoint that it will replace does not count against the quota."""
        with self._growing() as key:
            with self._lock:  # only one of its successors gets that room
                old = None if name in self._replacing.values() else self._find(name)
                self._replacing[key] = name
            admit = partial(self._admit, key, old.size + _OVERHEAD if old else 0, limit)
            with closing(Draft(self._catalog.folder, admit)) as draft:
                yield draft

    def put_checkpoint(self, name: str, draft: Draft) -> dict[str, object]:
        stored, now = draft.finish(), time.time()
        running.check()
        draft.is_kept = True
        try:
            with self._database.transaction():
                old = self._find(name)
                self._run("REPLACE INTO checkpoints VALUES (?,?,?,?,?,?)", name, *stored, now)
        except Error:  # a commit that reports a failure may yet have reached the disk
            draft.is_kept = self._find(name) == stored
            raise
        if old is not None:
            files.remove(self._catalog.folder / old.file)
        return {"name": name, "bytes": stored.size, "saved_at": now}

    def open_checkpoint(self, name: str) -> tuple[BinaryIO, Stored]:
        """The file has passed its checksum, and stays whole if the checkpoint is replaced."""
        label = f"the checkpoint {quote(name)}"
        with self._database.transaction():
            file = self._catalog.open(stored := self._require(name), label)
        try:
            files.check(file, stored, label)
        except BaseException:
            file.close()
            raise
        return file, stored

    def checkpoints(self) -> list[dict[str, Any]]:
        rows = self._run("SELECT name, size, saved FROM checkpoints WHERE namespace = ? ORDER BY 1")
        return [{"name": name, "bytes": size, "saved_at": saved} for name, size, saved in rows]

    def delete_checkpoint(self, name: str) -> None:
        with self._database.transaction():
            stored = self._require(name)
            self._run(f"DELETE {_CHECKPOINT}", name)
        files.remove(self._catalog.folder / stored.file)

    def clear(self) -> None:
        with self._database.transaction():
            rows = self._run("SELECT file FROM checkpoints WHERE namespace = ?")
            self._run("DELETE FROM checkpoints WHERE namespace = ?")
            self._run("DELETE FROM functions WHERE namespace = ?")
        for (file,) in rows:
            files.remove(self._catalog.folder / file)
