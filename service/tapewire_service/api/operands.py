"""Turning a request's tensors, handles and variables into the runtime's, and results back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tapewire.errors import InvalidValue, quote
from tapewire.ir.dtypes import DType
from tapewire_service.api import bodies
from tapewire_service.api.models import VariableRef
from tapewire_service.devices.base import Device
from tapewire_service.runtime.calls import Operand
from tapewire_service.runtime.session import Session, expect
from tapewire_service.runtime.state import Runtime
from tapewire_service.runtime.tapes import Tape, Value


class Operands:
    """Names are looked up at once, on the event loop. Tensors are decoded later, off it."""

    def __init__(self, runtime: Runtime, session: Session) -> None:
        self._runtime, self._session = runtime, session

    def named(self, name: str | VariableRef) -> Operand:
        if isinstance(name, VariableRef):
            return self._runtime.variables.get(name.variable)
        return expect(self._session.find(name).get(), Value)

    def tape(self, key: str) -> Tape:
        return expect(self._session.find(key, "tape").get(), Tape)

    def given(
        self, data: Any, label: str, dtype: DType | None, device: Device
    ) -> Callable[[], Operand]:
        kind = next((k for k in ("handle", "variable") if isinstance(data, dict) and k in data), "")
        if not kind:
            return lambda: Value(bodies.decode(data, label, dtype, device, self._session.meter))
        # A kept output may be passed back as it came, with its dtype and shape.
        if not isinstance(data[kind], str) or data.keys() - {kind, "dtype", "shape"}:
            raise InvalidValue(f'{label} should be {{"{kind}": name}}, not {quote(data)}')
        found = self.named(data[kind] if kind == "handle" else VariableRef(variable=data[kind]))
        return lambda: found

    def result(self, value: Value, keep: bool) -> Any:
        """What `bodies.reply` takes."""
        if not keep:
            return value.buffer
        return {"handle": self._session.keep(value), **value.buffer.type.to_json()}


def require_session(session: str | None, **features: object) -> None:
    for name, used in features.items():
        if used and session is None:
            raise InvalidValue(f'"{name}" needs a "session"; POST /v1/sessions makes one')
