"""Variables, and the names under which they outlive their sessions."""

from __future__ import annotations

import threading
from typing import Literal

from tapewire.errors import Conflict, NotFound, quote
from tapewire.ir import types
from tapewire.ir.dtypes import is_inexact
from tapewire.ir.graph import check_name
from tapewire_service.runtime.memory import Buffer
from tapewire_service.runtime.tapes import Entry, Value

IfExists = Literal["error", "open", "replace"]


class Variable:
    """Assigning swaps the buffer, so whatever holds the old value keeps it. Writers take `lock`."""

    def __init__(self, buffer: Buffer, name: str | None, trainable: bool) -> None:
        self.name, self.trainable = name, trainable
        self.type, self.device = buffer.type, buffer.device
        self.buffer: Buffer | None = buffer
        self.lock = threading.Lock()
        entry = Entry(trainable=trainable)
        self.id = entry.number
        self._link = (entry, 0) if is_inexact(buffer.type.dtype) else None

    def read(self) -> Value:
        buffer = self.buffer
        if buffer is None:
            label = "this variable" if self.name is None else f"the variable {quote(self.name)}"
            raise NotFound(f"{label} has been deleted or replaced")
        return Value(buffer, self._link)

    def assign(self, buffer: Buffer) -> None:
        types.bind([("the new value", self.type, buffer.type)])
        with self.lock:
            self.read()
            self.buffer = buffer

    def describe(self) -> dict[str, object]:
        return {**self.type.to_json(), "device": self.device.name, "trainable": self.trainable}


class Variables:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._named: dict[str, Variable] = {}

    def create(
        self, buffer: Buffer, name: str | None, trainable: bool, if_exists: IfExists
    ) -> Variable:
        variable = Variable(buffer, name, trainable)
        if name is None:
            return variable
        with self._lock:
            old = self._named.get(check_name(name, "a variable's name"))
            if old is not None and if_exists == "error":
                raise Conflict(
                    f'the variable {quote(name)} exists; set if_exists to "open" or "replace"'
                )
            if old is not None and if_exists == "open":
                if old.type != buffer.type:
                    raise Conflict(f"the variable {quote(name)} is {old.type}, not {buffer.type}")
                return old
            self._named[name] = variable
        if old is not None:
            self.delete(old)
        return variable

    def get(self, name: str) -> Variable:
        variable = self._named.get(name)
        if variable is None:
            raise NotFound(f"there is no variable {quote(name)}")
        return variable

    def delete(self, variable: Variable) -> None:
        with self._lock:
            if variable.name is not None and self._named.get(variable.name) is variable:
                del self._named[variable.name]
        with variable.lock:
            variable.buffer = None

    def all(self) -> dict[str, Variable]:
        with self._lock:
            return dict(sorted(self._named.items()))
