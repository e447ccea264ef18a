"""How large a def may be, and how long work on one may take."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tapewire.errors import Error, ResourceExhausted, TooLarge

MAX_DEF_BYTES = 48 * 1024 * 1024
MAX_NODES = 250_000
MAX_DERIVED_NODES = 4 * MAX_NODES  # in one graph, once its gradients are expanded
MAX_NESTING = 16
MAX_CONTAINERS = 4_000_000  # in one JSON text; each takes 25 times its bytes once it is parsed
COMPILE_SECONDS = 300.0


class _Running(threading.local):
    budget: tuple[float, float] | None = None  # the seconds, and when they end
    report: Callable[[Error], None] | None = None
    """If the work may seem to end before it does: what hears of a failure after that."""

    def check(self) -> None:
        """Raises if this thread's work has been called off. A lane puts its own check here."""


running = _Running()


@contextmanager
def compiling(seconds: float) -> Iterator[None]:
    outer = running.budget
    running.budget = outer or (seconds, time.monotonic() + seconds)
    try:
        yield
    finally:
        running.budget = outer


def check_progress(nodes: int = 0) -> None:
    """Every pass calls this as it goes. It acts only while `compiling`."""
    if (budget := running.budget) is not None:
        running.check()
        if time.monotonic() > budget[1]:
            raise ResourceExhausted(
                f"this def takes more than the server's limit of {budget[0]:g} s to compile; "
                "write its repetitions with tw.scan or tw.while_loop"
            )
        if nodes > MAX_DERIVED_NODES:
            raise ResourceExhausted(f"this def's gradients pass {MAX_DERIVED_NODES:,} nodes")


def check_def_size(size: int) -> None:
    if size > MAX_DEF_BYTES:
        raise TooLarge(f"the def is {size:,} bytes; the limit is {MAX_DEF_BYTES:,}")


def check_containers(text: bytes) -> None:
    if len(text) > MAX_CONTAINERS and text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
        raise TooLarge(f"a JSON text has at most {MAX_CONTAINERS:,} lists and objects")
