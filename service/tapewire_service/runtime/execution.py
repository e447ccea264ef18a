"""One run of a plan: within the quotas, in turn with other sessions, and undone if it fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tapewire.errors import ResourceExhausted
from tapewire.ir.limits import running
from tapewire_service.compiler.plan import Plan
from tapewire_service.compiler.supervisor import Supervisor
from tapewire_service.devices.base import Device
from tapewire_service.runtime.memory import Buffer, Meter


class Loan(NamedTuple):
    """The inputs that a call may change from its start, and how it asks for others at its end."""

    borrowed: tuple[int, ...]
    claim: Callable[[Sequence[int]], Collection[int]]


NO_LOAN = Loan((), lambda positions: ())


class _Share:
    """What a run has of its device. Time that it spends in line does not count against it."""

    __slots__ = ("_began", "_device", "_meter", "_reserved", "_size", "_spent", "_turn_ends")

    def __init__(self, size: int, device: Device, meter: Meter) -> None:
        meter.reserve(size, device)
        self._size, self._reserved, self._device, self._meter = size, size, device, meter
        self._spent = self._began = 0.0
        self._turn_ends = float("inf")

    def take_turn(self) -> None:
        self._turn_ends = self._device.turns.take(self)
        self._began = time.monotonic()

    def check(self, goes_on: bool = True) -> None:
        running.check()
        if not self._device.is_host:
            self._device.pace()
        if (now := time.monotonic()) > self._turn_ends:
            self._spent += now - self._began
            if self._spent > (limit := self._meter.limits.seconds or self._spent):
                raise ResourceExhausted(f"the call ran past the token's limit of {limit:g} s")
            if goes_on:
                self.take_turn()

    def admit(self, extra: int) -> None:
        self._meter.reserve(self._size + extra - self._reserved, self._device)
        self._reserved = self._size + extra

    def leave(self) -> None:
        if self._began:
            self._device.turns.leave(self)
        if self._reserved:
            self._meter.reserve(-self._reserved, self._device)


def execute(
    plan: Plan, inputs: Sequence[Buffer], device: Device, meter: Meter, loan: Loan
) -> list[Buffer]:
    """It may change the inputs on `loan`, unless it fails or is cancelled."""
    arrays, buffers = [], {}  # an output may be an input, or come twice
    for x in inputs:
        x = x if x.device is device else x.on(device, meter)
        arrays.append(x.array)
        buffers[id(x.array)] = x
    lent: Sequence[Any] = [arrays[i] for i in loan.borrowed] if loan.borrowed else ()
    share = _Share(plan.peak_bytes, device, meter)
    boss = Supervisor(share.check, share.admit, lent, loan.claim)
    try:
        if not plan.is_brief:
            share.take_turn()
        results = device.run(plan, arrays, boss)
        if not boss.is_final:
            share.check(goes_on=False)
    except BaseException:
        device.undo(boss)
        raise
    finally:
        share.leave()
    meter.count_call(plan.kernels)
    outputs = []
    for array, type_ in zip(results, plan.output_types, strict=True):
        if (key := id(array)) not in buffers:
            type_ = type_ if type_.shape == array.shape else type_._replace(shape=array.shape)
            buffers[key] = Buffer(array, type_, device, meter)
        outputs.append(buffers[key])
    return outputs
