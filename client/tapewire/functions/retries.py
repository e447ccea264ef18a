"""Tracing a function again, with its control flow converted in another way, when a trace fails.

A rolled loop makes traced values of the host arrays that it writes, and loses track of which arrays
are one. Code after the loop may need either, and must then work as it would have unrolled.

And only the functions that the user's code calls are rewritten. One that Python calls, such as a
property or an operator, has its code replaced for the time of the trace, once it has failed.

A function that turns out to capture a parallel tensor is traced again inside that tensor's device.
"""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import CodeType, FunctionType
from typing import TypeVar

from tapewire.errors import NeedsValue, TraceError
from tapewire.flow import rewritten_code
from tapewire.ir.limits import MAX_NODES
from tapewire.syntax import original_of
from tapewire.tracer.context import placed
from tapewire.tracer.packages import is_users
from tapewire.tracer.placement import LateParallel
from tapewire.tracer.rolling import FlowState, Unrolled

T = TypeVar("T")
_MANY_NODES = 4000


def _plain_functions(error: TraceError) -> list[tuple[FunctionType, CodeType]]:
    """The user's functions that needed a value and were not rewritten, with their new code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [x for x in frames if is_users(x.f_globals.get("__name__"), "")]
    if not isinstance(error, NeedsValue) or not own or original_of(code := own[-1].f_code):
        return []
    new = rewritten_code(code, own[-1].f_globals)
    if new is None or new.co_freevars != code.co_freevars:
        return []
    holders = [x for x in gc.get_referrers(code) if type(x) is FunctionType]
    return [(x, new) for x in holders if x.__code__ is code]


class Retries:
    """The attempts at tracing one call, as far as control flow goes."""

    def __init__(self, obstacle: str) -> None:
        self.obstacle = obstacle
        """Why no loop is rolled, or the empty string."""
        self.is_undone = True
        """Whether the latest failed attempt has left Python's state as it was."""
        self._states: list[FlowState] = []
        self._device: str | None = None

    def next_state(self) -> FlowState:
        prints = max((x.prints for x in self._states), default=0)
        self._states.append(FlowState(may_roll=not self.obstacle, repeated_prints=prints))
        return self._states[-1]

    def run(self, trace: Callable[[], T]) -> T:
        replaced: list[tuple[FunctionType, CodeType]] = []
        try:
            while True:
                try:
                    with placed(self._device) if self._device else nullcontext():
                        return trace()
                except TraceError as error:
                    if not self._may_help(error, replaced):
                        raise
        finally:
            for function, code in replaced:
                function.__code__ = code

    def _may_help(self, error: TraceError, replaced: list[tuple[FunctionType, CodeType]]) -> bool:
        """Change what may have caused an error, and say whether to trace again."""
        if isinstance(error, LateParallel) and error.device and not self._device:
            self._device = error.device.name
            return self.is_undone
        if self.is_undone and (found := _plain_functions(error)):
            for function, code in found:
                replaced.append((function, function.__code__))
                function.__code__ = code
            return True
        if self.obstacle or not 0 < max(x.rolled_trips for x in self._states) <= MAX_NODES:
            return False
        self.obstacle = "after the loop, " + str(error).partition("\n")[0]
        return self.is_undone

    def slowest_loop(self) -> Unrolled | None:
        """The unrolled loop that has made the last attempt slow, if one has."""
        loops = [x._replace(reason=x.reason or self.obstacle) for x in self._states[-1].unrolled]
        slow = [x for x in loops if x.reason and x.nodes >= _MANY_NODES]
        return max(slow, key=lambda x: x.nodes, default=None)
