"""Which arrays a plan may overwrite, and how many bytes it holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tapewire.ir.control import is_stack
from tapewire_service.compiler.schedule import Schedule, reads_of


class Ownership:
    """Follows a schedule step by step. A plan owns what it makes, and the inputs given to it."""

    def __init__(self, schedule: Schedule, given: Iterable[str]) -> None:
        self._types, self._layouts = schedule.graph.types, schedule.layouts
        self._weights = dict.fromkeys(given, 0)  # of each owned array; its giver counts an input
        self._live = self.peak = self._at = 0
        self._last_read: dict[str, int] = {}
        for at, names in enumerate([*map(reads_of, schedule.steps), schedule.graph.outputs]):
            self._last_read.update(dict.fromkeys(map(self.base, names), at))

    def base(self, name: str) -> str:
        return self._layouts[name].base

    def is_whole(self, name: str) -> bool:
        """Whether it is all of its base, in the same order."""
        layout = self._layouts[name]
        same_size = math.prod(layout.shape) == math.prod(self._layouts[layout.base].shape)
        return same_size and layout.is_dense()

    def may_take(self, name: str, reads: Sequence[str]) -> bool:
        """Whether the current step, which has these operands, may overwrite this one."""
        base = self.base(name)
        is_last = base in self._weights and self._last_read[base] == self._at
        return is_last and self.is_whole(name) and [*map(self.base, reads)].count(base) == 1

    def take(self, name: str) -> int:
        """Give an array up. Returns the bytes that it counted for."""
        weight = self._weights.pop(self.base(name))
        self._live -= weight
        return weight

    def owns(self, name: str) -> bool:
        return self.base(name) in self._weights

    def size(self, name: str) -> int:
        return 0 if is_stack(self._types[name]) else self._types[name].nbytes

    def make(self, name: str, weight: int | None = None) -> None:
        self._weights[name] = self.size(name) if weight is None else weight
        self._live += self._weights[name]

    def reserve(self, size: int) -> None:
        """Bytes that stay until the end."""
        self._live += size

    def advance(self, used: Iterable[str], scratch: int = 0) -> None:
        """End the current step, which read or made these values."""
        self.peak = max(self.peak, self._live + scratch)
        for base in map(self.base, used):
            if base in self._weights and self._last_read.get(base, 0) <= self._at:
                self.take(base)
        self._at += 1
