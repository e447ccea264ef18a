"""A server's devices, and which one new work goes to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tapewire.errors import NotFound, quote
from tapewire_service.devices.base import Device

_SESSION_LOAD = 1 / 16  # a session weighs as much as this share of a card's memory


class Devices:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.by_name = {device.name: device for device in devices}
        self.first = devices[0]

    def __iter__(self) -> Iterator[Device]:
        return iter(self.by_name.values())

    def get(self, name: str | None) -> Device:
        """With no name, the least loaded GPU, unless the first device is a CPU."""
        if name is None:
            gpus = [] if self.first.is_host else [x for x in self if not x.is_host]
            return min(gpus, key=_load, default=self.first)
        if name not in self.by_name:
            raise NotFound(f"there is no device {quote(name)}; there is {', '.join(self.by_name)}")
        return self.by_name[name]


def _load(device: Device) -> float:
    held = device.used_bytes + device.reserved_bytes
    return held / device.memory_bytes + _SESSION_LOAD * device.sessions
