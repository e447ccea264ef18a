"""An embedded server's checkpoints and exports, which lie in the project's own folder.

Version 0.1 kept those of all projects in one shared folder. What is there is copied when a project
first asks for it by name. The shared folder is only read, since other projects may need it too.
"""

from __future__ import annotations

import json
import logging
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from tapewire.errors import quote
from tapewire_service.context import Check, never_stop
from tapewire_service.store import files
from tapewire_service.store.catalog import Catalog
from tapewire_service.store.database import STATE_FILE, disk_errors
from tapewire_service.store.files import Draft, Stored
from tapewire_service.store.namespace_store import Kind, NamespaceStore

log = logging.getLogger(__name__)


class ProjectStore(NamespaceStore):
    """A project's store, which falls back on the `shared` folder for names that it lacks."""

    def __init__(self, shared: Path, catalog: Catalog, namespace: str) -> None:
        super().__init__(catalog, namespace)
        self._shared = shared

    def _run(self, statement: str, *values: object) -> list[Any]:
        self._database.close_if_removed()  # as by `git clean`
        return super()._run(statement, *values)

    def _shared_rows(self, kind: Kind) -> dict[str, tuple[Any, ...]]:
        """Return by name the shared folder's rows that this project has never saved or deleted.

        Each is `(file, size, checksum, saved)`, and for an export also its summary and its def.
        """
        if not (path := self._shared / STATE_FILE).exists():
            return {}
        with disk_errors(), closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as old:
            rows = {row[1]: row[2:] for row in old.execute(f"SELECT * FROM {kind}s")}
        if self._database.exists():
            for (name,) in self._database.run("SELECT name FROM migrated WHERE kind = ?", kind):
                rows.pop(name, None)
        return rows

    def _migrate(self, kind: Kind, name: str) -> None:
        """Copy a checkpoint or an export from the shared folder, if only that has it."""
        if self._find(kind, name) or (row := self._shared_rows(kind).get(name)) is None:
            return
        stored, label = Stored(*row[:3]), f"the {kind} {quote(name)}"
        with (
            disk_errors(),
            (self._shared / "tensors" / stored.file).open("rb") as file,
            self.draft(kind, name, None) as draft,
        ):
            files.verify(file, stored, label, never_stop)
            while block := file.read(files.BLOCK):
                draft.write(block)
            self.put(kind, name, draft, never_stop, *row[4:])
        log.warning(
            "Copied %s from %s, which all projects used to share, to %s",
            label,
            self._shared,
            self._catalog.folder.parent,
        )

    def _note_own(self, kind: Kind, name: str) -> None:
        """Hide the shared folder's entry of this name from the project, for good."""
        self._database.run("REPLACE INTO migrated VALUES (?,?)", kind, name)

    def put(
        self, kind: Kind, name: str, draft: Draft, check: Check, *texts: str
    ) -> dict[str, object]:
        found = super().put(kind, name, draft, check, *texts)
        self._note_own(kind, name)
        with disk_errors():
            self._catalog.folder.with_name(".gitignore").write_text("*\n")
        return found

    def open(self, kind: Kind, name: str, check: Check = never_stop) -> tuple[BinaryIO, Stored]:
        self._migrate(kind, name)
        return super().open(kind, name, check)

    def export_texts(self, name: str) -> tuple[str, str] | None:
        self._migrate("export", name)
        return super().export_texts(name)

    def delete(self, kind: Kind, name: str) -> None:
        is_shared = name in self._shared_rows(kind)
        if is_shared:
            self._note_own(kind, name)
        if not is_shared or self._find(kind, name):
            super().delete(kind, name)

    def checkpoints(self) -> list[dict[str, Any]]:
        found = {
            name: {"name": name, "bytes": row[1], "saved_at": row[3]}
            for name, row in self._shared_rows("checkpoint").items()
        }
        found |= {x["name"]: x for x in super().checkpoints()}
        return [found[name] for name in sorted(found)]

    def exports(self) -> dict[str, Any]:
        found = {name: json.loads(row[4]) for name, row in self._shared_rows("export").items()}
        return dict(sorted((found | super().exports()).items()))
