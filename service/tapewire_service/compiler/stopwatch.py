"""Timing a plan by the def's nodes, as a tracer of its lines. Other runs pay nothing for this."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

FILE = "<tapewire plan>"
NODES = "nodes"
"""In a plan's namespace: for each line of its source, the origins of the nodes that it computes."""


class Stopwatch:
    """A kernel's time is divided evenly between its nodes. `synchronize` waits for the device."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.seconds: defaultdict[int, float] = defaultdict(float)
        self._synchronize, self._since = synchronize, 0.0
        self._running: list[Sequence[int]] = [()]  # for each plan on the stack

    def __enter__(self) -> None:
        self._outer = sys.gettrace()
        sys.settrace(self._on_call)

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._outer)

    def _lap(self) -> None:
        self._synchronize()
        spent, nodes = time.perf_counter() - self._since, self._running[-1]
        for node in nodes:
            self.seconds[node] += spent / len(nodes)
        self._since = time.perf_counter()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != FILE:
            return None
        self._lap()
        self._running.append(())
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._lap()
        if event == "return":
            self._running.pop()
        else:
            self._running[-1] = frame.f_globals[NODES][frame.f_lineno - 1]
        return self._on_line
