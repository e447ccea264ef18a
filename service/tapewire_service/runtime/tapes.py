"""Recording calls on tapes.

The record hangs from the results: a value links to the call that made it, and that call to its
inputs' links. A tape holds it only weakly, so a call's saved tensors go as soon as nothing can
reach its results, or as soon as no tape that recorded it is left. Sets of inputs and of outputs
are bit masks.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from tapewire.ir.dtypes import is_inexact
from tapewire_service.devices.base import Device
from tapewire_service.runtime.execution import NO_LOAN, Loan
from tapewire_service.runtime.functions import Derivative, Function
from tapewire_service.runtime.memory import Buffer, Meter

_numbers = itertools.count()


class Entry:
    """A recorded call; or, with no record, a value that something may watch."""

    __slots__ = ("__weakref__", "number", "record", "recorded", "tracked", "trainable")

    def __init__(self, record: Record | None = None, trainable: bool = False) -> None:
        self.number = next(_numbers)
        self.record = record
        self.trainable = trainable  # then every tape tracks it
        self.recorded: dict[int, int] = {}  # tape -> the inputs that it was tracking
        self.tracked: dict[int, int] = {}  # tape -> the outputs that it tracks


Link = tuple[Entry, int]


class Record:
    __slots__ = ("derivative", "device", "inputs", "saved")

    def __init__(
        self, derivative: Derivative, device: Device, inputs: list[Link | None], saved: list[Buffer]
    ) -> None:
        self.derivative, self.device, self.inputs, self.saved = derivative, device, inputs, saved


class Value:
    """A tensor: a buffer, and its place in the record."""

    __slots__ = ("buffer", "link")

    def __init__(self, buffer: Buffer, link: Link | None = None) -> None:
        self.buffer, self.link = buffer, link

    def linked(self) -> Link | None:
        if self.link is None and is_inexact(self.buffer.type.dtype):
            self.link = (Entry(), 0)
        return self.link


class Tape:
    def __init__(self, persistent: bool) -> None:
        self.key = next(_numbers)
        self.persistent = persistent
        self.spent = False
        self._entries: weakref.WeakSet[Entry] = weakref.WeakSet()

    def tracks(self, link: Link | None) -> bool:
        if link is None:
            return False
        entry, index = link
        return entry.trainable or bool(entry.tracked.get(self.key, 0) >> index & 1)

    def track(self, entry: Entry, outputs: int) -> None:
        entry.tracked[self.key] = entry.tracked.get(self.key, 0) | outputs
        self._entries.add(entry)

    def watch(self, value: Value) -> None:
        if link := value.linked():
            self.track(link[0], 1 << link[1])

    def forget(self, entry: Entry) -> None:
        entry.tracked.pop(self.key, None)
        if entry.recorded.pop(self.key, None) and not entry.recorded:
            entry.record = None

    def close(self) -> None:
        self.spent = True
        for entry in list(self._entries):
            self.forget(entry)

    __del__ = close


def reached(dependencies: Sequence[int], inputs: int) -> int:
    """The outputs that are connected to any of these inputs."""
    return sum([1 << j for j, bits in enumerate(dependencies) if bits & inputs])


def apply(
    function: Function,
    inputs: Sequence[Value],
    device: Device,
    meter: Meter,
    tapes: Sequence[Tape],
    loan: Loan = NO_LOAN,
) -> tuple[list[Value], list[Buffer]]:
    """Run a function, and record it on the tapes that track an input which reaches an output.

    Returns its outputs, and the new values of the inputs that it updates.
    """
    recorders, wrt = [], 0
    for tape in tapes:
        watched = sum([1 << i for i, x in enumerate(inputs) if tape.tracks(x.link)])
        if not tape.spent and reached(function.dependencies, watched):
            recorders.append((tape, watched))
            wrt |= watched
    buffers, count = [x.buffer for x in inputs], len(function.graph.outputs)
    if not recorders:
        results = function.run(buffers, device, meter, loan)
        return [Value(x) for x in results[:count]], results[count:]

    derivative = function.derivative(wrt)
    forward = derivative.forward
    results = forward.run(buffers, device, meter)
    buffers += results
    saved = [buffers[i] for i in derivative.saved]
    entry = Entry(Record(derivative, device, [x.linked() for x in inputs], saved))
    for tape, watched in recorders:
        entry.recorded[tape.key] = watched
        tape.track(entry, reached(forward.dependencies, watched))
    # An output that no gradient reaches must not keep the record alive.
    outputs = [
        Value(x, (entry, j) if bits & wrt else None)
        for j, (x, bits) in enumerate(zip(results, function.dependencies, strict=False))
    ]
    return outputs, results[len(forward.graph.outputs) :]
