"""Arrays on devices, and the count of the bytes that they hold."""

from __future__ import annotations

import threading
from typing import Any

from tapewire.errors import ResourceExhausted
from tapewire.ir.dtypes import HostArray
from tapewire.ir.types import TensorType
from tapewire_service.devices.base import Device

_lock = threading.RLock()  # a buffer may be collected while its own thread holds this


class Meter:
    """Counts the buffers that a session made, wherever they are now. `total` is the server's."""

    def __init__(self, total: Meter | None = None) -> None:
        self.tensors = self.bytes = self.peak = self.changes = 0
        self.launches = 0  # of fused kernels
        self._total = total

    def add(self, tensors: int, size: int) -> None:
        meter: Meter | None = self
        with _lock:
            while meter is not None:
                meter.changes += 1
                meter.tensors += tensors
                meter.bytes += size
                if meter.bytes > meter.peak:
                    meter.peak = meter.bytes
                meter = meter._total

    def launched(self, kernels: int) -> None:
        with _lock:
            self.launches += kernels
            if self._total is not None:
                self._total.launched(kernels)

    def admit(self, size: int, device: Device) -> None:
        """Comes before work that will hold up to `size` bytes more."""
        if size > device.memory_bytes:
            raise ResourceExhausted(
                f"this needs {size:,} bytes, and {device.name} has {device.memory_bytes:,}"
            )
        if self.bytes + size > self.peak:
            self.peak = self.bytes + size


class Buffer:
    """An array that tensors, tapes, variables and feeds share. Only a sole holder may write it."""

    __slots__ = ("_meter", "array", "device", "type")

    def __init__(self, array: Any, type_: TensorType, device: Device, meter: Meter) -> None:
        self.array, self.type, self.device, self._meter = array, type_, device, meter
        meter.add(1, array.nbytes)

    def __del__(self) -> None:
        self._meter.add(-1, -self.array.nbytes)

    @classmethod
    def from_host(cls, array: HostArray, device: Device, meter: Meter) -> Buffer:
        return cls(device.from_host(array), TensorType(array.dtype, array.shape), device, meter)

    def on(self, device: Device, meter: Meter) -> Buffer:
        if device is self.device:
            return self
        return Buffer.from_host(self.device.to_host(self.array), device, meter)
