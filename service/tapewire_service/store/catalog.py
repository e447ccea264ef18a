"""The data directory: its database, its files of tensors, and the room on its disk."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tapewire.errors import Unavailable
from tapewire_service.store import files
from tapewire_service.store.database import STATE_FILE, Database, disk_errors
from tapewire_service.store.files import Stored
from tapewire_service.store.formats import FORMATS
from tapewire_service.store.room import Room

NAMESPACE_TABLES = "functions", "checkpoints", "exports"


class Catalog:
    """The handle to one data directory, which the stores of all namespaces share."""

    def __init__(self, directory: Path) -> None:
        self.database = Database(directory / STATE_FILE, FORMATS)
        self.folder, self.room = directory / "tensors", Room(directory)

    def sweep(self, age: float) -> None:
        """Remove the tensor files that no row names and that are at least `age` seconds old."""
        tables = "checkpoints", "exports", "named_files"
        rows = self.database.run(" UNION ".join(f"SELECT file FROM {x}" for x in tables))
        files.sweep(self.folder, {file for (file,) in rows}, age)

    def namespaces(self) -> list[str]:
        union = " UNION ".join(f"SELECT namespace FROM {x}" for x in (*NAMESPACE_TABLES, "cuts"))
        return [name for (name,) in self.database.run(union)]

    def open(self, stored: Stored, label: str) -> BinaryIO:
        with disk_errors():
            try:
                return (self.folder / stored.file).open("rb")
            except FileNotFoundError:
                raise Unavailable(f"the file of {label} is missing on the server") from None

    def is_sound(self, stored: Stored) -> bool:
        """Whether the file exists, and has its recorded size and checksum."""
        path = self.folder / stored.file
        with disk_errors(), suppress(FileNotFoundError), path.open("rb") as file:
            return files.is_sound(file, stored)
        return False

    def set_aside(self, stored: Stored) -> None:
        """Rename a damaged file, so that no sweep will remove it."""
        with disk_errors(), suppress(FileNotFoundError):
            (self.folder / stored.file).rename(self.folder / f"{stored.file}.damaged")
