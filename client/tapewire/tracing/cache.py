"""One function's traces, and what it has learnt of which arguments change."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tapewire import forks
from tapewire.core.keys import static_key
from tapewire.host.guards import Alive, first_broken
from tapewire.ir.types import TensorType
from tapewire.lru import Lru
from tapewire.tracing.arguments import Arguments
from tapewire.tracing.tracer import Entry

_MAX_KEYS, _MAX_ENTRIES = 128, 32
_CHANGING = object()


class Cache:
    def __init__(self) -> None:
        self.count = 0
        self.warned: set[str] = set()
        self._lock = forks.lock()
        self._entries: Lru[Hashable, tuple[Entry, ...]] = Lru(_MAX_KEYS)
        self._scalars: Lru[str, object] = Lru(4096)  # by label: a value's key, or _CHANGING
        self._last: dict[str, Hashable] = {}  # by label: the latest trace's keys
        self._broken: str | None = None

    def find(self, arguments: Arguments, exact: bool) -> tuple[Entry, list[Any]] | None:
        """An entry and its host slots. An `exact` one has every scalar built in."""
        key = (arguments.structure, *arguments.keys)
        for entry in self._entries.get(key) or ():
            if exact and (entry.numbers or entry.scalars):
                continue
            if (slots := entry.admits(arguments)) is None:
                continue
            if (broken := first_broken(entry.checks)) is None:
                return entry, slots
            self._broken = broken.label
            if not broken.may_return():
                self._drop(key, entry)
        return None

    def _drop(self, key: Hashable, entry: Entry) -> None:
        self._entries.put(key, tuple(x for x in self._entries.get(key) or () if x is not entry))

    def changing(self, arguments: Arguments, labels: Sequence[str]) -> list[int]:
        """The scalars that have had another value in an earlier call."""
        for i in arguments.numbers:
            now, old = static_key(arguments.leaves[i]), self._scalars.get(labels[i])
            self._scalars.put(labels[i], now if old is None or old == now else _CHANGING)
        return [i for i in arguments.numbers if self._scalars.get(labels[i]) is _CHANGING]

    def add(self, arguments: Arguments, labels: Sequence[str], entry: Entry) -> str:
        """Returns why the traces before it did not serve."""
        key = (arguments.structure, *arguments.keys)
        now = dict(zip(labels, arguments.keys, strict=True))
        needed = [labels[i] for i, _ in entry.fixed if self._scalars.get(labels[i]) is _CHANGING]
        needed += [entry.program.host.labels[slot] for slot in entry.program.host.pinned]
        with self._lock:
            for other, entries in self._entries.items():
                if any(isinstance(x, Alive) and not x.holds() for e in entries for x in e.checks):
                    self._entries.pop(other)
            self._entries.put(key, (entry, *(self._entries.get(key) or ())[: _MAX_ENTRIES - 1]))
            cause = _cause(self._last, now, self._broken, needed)
            self.count, self._last, self._broken = self.count + 1, now, None
        return cause


def _cause(
    old: dict[str, Hashable], new: dict[str, Hashable], broken: str | None, needed: Sequence[str]
) -> str:
    if broken is not None:
        return (
            f"`{broken}`, which it reads, has changed; pass that as an argument, or use a variable"
        )
    if old.keys() != new.keys():
        return "the nesting of its arguments has changed"
    for label, key in new.items():
        if key != old[label] and type(key) is TensorType is type(old[label]):
            return (
                f"`{label}` changed from {old[label]} to {key}; "
                "an input_signature with named dims serves every size"
            )
        if key != old[label]:
            return f"`{label}` is another object or value than before; reuse one, or pass an array"
    if needed:
        return (
            f"Python needs the value of `{needed[0]}`, and that changes; use np.* functions on it"
        )
    return "a tensor whose value Python read, or an argument's layout, has changed"
