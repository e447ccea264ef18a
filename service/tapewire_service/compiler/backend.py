"""What a device gives the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tapewire.ir.control import Loop
from tapewire_service.compiler.kernel import Launch
from tapewire_service.compiler.policy import Policy


class FastLoop(Protocol):
    def __call__(self, arrays: Sequence[Any], trip: int, stop: int, length: int) -> tuple[int, int]:
        """Runs some of the trips up to `stop` on the operands and stacks. Gives the next trip, and
        a status of `c_loops`."""


class Backend(Protocol):
    xp: Any
    is_host: bool
    policy: Policy
    library: Mapping[str, Callable[..., Any]]
    """The kernels of `kernels.table`, or faster ones."""

    def launchers(self, launches: Sequence[Launch]) -> list[Callable[..., None]]:
        """For each launch, a function of the loads' arrays and the stores'."""

    def fast_loop(self, loop: Loop) -> FastLoop | None: ...
