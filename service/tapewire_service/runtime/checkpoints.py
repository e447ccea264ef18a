"""Tensors to safetensors files and back, a block at a time. None of this is for the event loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import BinaryIO

from tapewire.errors import NotFound, Unavailable, quote
from tapewire.ir import types
from tapewire.ir.dtypes import raw
from tapewire.ir.limits import running
from tapewire_service.devices.base import Device
from tapewire_service.runtime import variables
from tapewire_service.runtime.memory import Buffer, Meter
from tapewire_service.runtime.tapes import Value
from tapewire_service.runtime.transfers import Intake
from tapewire_service.runtime.variables import Variable
from tapewire_service.store import layout
from tapewire_service.store.catalog import Shelf
from tapewire_service.store.database import disk_errors
from tapewire_service.store.files import BLOCK, Draft


def write(draft: Draft, buffers: Mapping[str, Buffer]) -> None:
    header, order = layout.arrange({key: x.type for key, x in buffers.items()})
    draft.admit(len(header) + sum(x.type.nbytes for x in buffers.values()))
    draft.write(header)
    for buffer in map(buffers.__getitem__, order):
        size, step = math.prod(buffer.type.sizes), BLOCK // buffer.type.dtype.itemsize
        for at in range(0, size, step):
            running.check()
            draft.write(raw(buffer.device.read(buffer.array, at, min(at + step, size))))


def read(file: BinaryIO, place: layout.Place, device: Device, meter: Meter) -> Buffer:
    intake = Intake(place.type, device, meter)
    with disk_errors():
        file.seek(place.offset)
        while intake.missing:
            running.check()
            if not (block := file.read(min(intake.missing, BLOCK))):
                raise Unavailable("a file on the server's disk has been cut short")
            intake.add(block)
    return intake.finish()


def save(
    shelf: Shelf, name: str, operands: Mapping[str, Value | Variable], meter: Meter
) -> dict[str, object]:
    """The variables are as they were at one moment. It is durable when this returns."""
    values, _ = variables.snapshot([*operands.values()])
    with shelf.draft(name, meter.limits.disk) as draft:
        write(draft, {key: x.buffer for key, x in zip(operands, values, strict=True)})
        return shelf.put_checkpoint(name, draft)


def load(shelf: Shelf, name: str, device: Device, meter: Meter) -> dict[str, Value]:
    with shelf.open_checkpoint(name)[0] as file:
        return {key: Value(read(file, x, device, meter)) for key, x in layout.places(file).items()}


def restore(shelf: Shelf, name: str, targets: Mapping[str, Variable], meter: Meter) -> None:
    """All the variables change at one moment, or none does."""
    with shelf.open_checkpoint(name)[0] as file:
        places = layout.places(file)
        for key, variable in targets.items():
            if key not in places:
                raise NotFound(
                    f"the checkpoint {quote(name)} has no tensor {quote(key)}; "
                    f"it has {quote([*places], 400)}"
                )
            types.bind([(f"the saved tensor {quote(key)}", variable.type, places[key].type)])
        buffers = [read(file, places[key], x.device, meter) for key, x in targets.items()]
    changed = [*targets.values()]
    with variables.writing(changed):
        variables.snapshot(changed)  # which fails if one has been deleted
        running.check()
        variables.commit(changed, buffers)
