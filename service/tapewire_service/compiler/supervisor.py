"""What a running plan reports to whoever runs it."""

from __future__ import annotations

from collections.abc import Callable


class Supervisor:
    """`check` raises if the work is to stop. `admit` raises if it cannot have that many bytes."""

    __slots__ = ("_admit", "check", "extra", "journal")

    def __init__(
        self,
        check: Callable[[], None] = lambda: None,
        admit: Callable[[int], None] = lambda size: None,
    ) -> None:
        self.check, self._admit = check, admit
        self.extra = 0
        """The bytes in stacks whose size the plan could not know."""
        self.journal: list[Callable[[], object]] = []
        """Run backwards, these undo the plan's writes to its borrowed inputs."""

    def grow(self, size: int) -> None:
        self.extra += size
        self._admit(self.extra)
