"""What a running plan reports to whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tapewire.errors import Cancelled
from tapewire_service.compiler.stopwatch import Stopwatch


class Supervisor:
    """`check` raises if the work is to stop. `admit` raises if it cannot have that many bytes.

    `lent` inputs may be written before the finale. `claim` comes before any write to an input, and
    says which may go ahead.
    `room` is for a plan that runs too far away to ask `admit`.
    """

    __slots__ = (
        "_admit",
        "_claim",
        "check",
        "extra",
        "is_final",
        "journal",
        "lent",
        "room",
        "stopwatch",
    )

    def __init__(
        self,
        check: Callable[[], None] = lambda: None,
        admit: Callable[[int], None] = lambda size: None,
        lent: Mapping[int, Any] | None = None,
        claim: Callable[[Sequence[int]], Collection[int]] = lambda positions: (),
        room: Callable[[], int] = lambda: 1 << 62,
    ) -> None:
        self.check, self._admit, self._claim, self.room = check, admit, claim, room
        self.lent = [(i, _memory(x)) for i, x in lent.items()] if lent else ()
        self.stopwatch: Stopwatch | None = None
        self.extra = 0
        """The bytes whose need the plan could not know, such as a while loop's stacks."""
        self.journal: list[Callable[[], object]] = []
        """Run backwards, these undo the plan's writes to its borrowed inputs."""
        self.is_final = False
        """Whether it is too late to call the work off."""

    def begin_finale(
        self, empty: Callable[..., Any], positions: Sequence[int], *old: Any
    ) -> list[Any]:
        """Where to put the new values of these inputs."""
        self.check()
        claimed = self._claim(positions)
        pairs = [(x, i in claimed) for i, x in zip(positions, old, strict=True)]
        self.grow(sum([x.nbytes for x, is_ours in pairs if not is_ours]))
        targets = [x if is_ours else empty(x.shape, x.dtype) for x, is_ours in pairs]
        self.is_final = True
        return targets

    def grow(self, size: int) -> None:
        self.extra += size
        self._admit(self.extra)

    def note(self, undoing: Callable[..., Callable[[], object]], target: Any, *rest: Any) -> None:
        """Comes before a write in place."""
        if positions := [i for i, x in self.lent if _memory(target) is x]:
            if not self._claim(positions):
                raise Cancelled("a variable that the call writes has been taken back")
            self.journal.append(undoing(target, *rest))


def _memory(array: Any) -> Any:
    return array if array.base is None else array.base
