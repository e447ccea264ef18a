"""What a running plan reports to whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class Supervisor:
    """`check` raises if the work is to stop. `admit` raises if it cannot have that many bytes."""

    __slots__ = ("_admit", "check", "extra", "journal", "lent")

    def __init__(
        self,
        check: Callable[[], None] = lambda: None,
        admit: Callable[[int], None] = lambda size: None,
        lent: Sequence[Any] = (),
    ) -> None:
        self.check, self._admit, self.lent = check, admit, [*map(_memory, lent)]
        self.extra = 0
        """The bytes in stacks whose size the plan could not know."""
        self.journal: list[Callable[[], object]] = []
        """Run backwards, these undo the plan's writes to its borrowed inputs."""

    def grow(self, size: int) -> None:
        self.extra += size
        self._admit(self.extra)

    def note(self, undoing: Callable[..., Callable[[], object]], target: Any, *rest: Any) -> None:
        """Comes before a write in place."""
        if any(_memory(target) is x for x in self.lent):
            self.journal.append(undoing(target, *rest))


def _memory(array: Any) -> Any:
    return array if array.base is None else array.base
