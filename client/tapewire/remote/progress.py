"""A bar on a terminal, for a transfer that turns out to be long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

LEAST_BYTES = 1 << 20
_AFTER = 1.0  # seconds from the first byte
_showing = threading.Lock()  # a terminal has room for one


@contextmanager
def bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that is told how many bytes are done."""
    began: float | None = None
    show: Callable[[int], None] | None = None

    def start() -> Callable[[int], None]:
        from rich import console, progress  # which takes a while

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
        display = progress.Progress(
            label,
            *columns,
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        stack.callback(_showing.release)
        task = stack.enter_context(display).add_task(label, total=total)
        return lambda done: display.update(task, completed=done)

    def update(done: int) -> None:
        nonlocal began, show
        if show is not None:
            show(done)
        elif is_terminal and 0 < done < total:
            began = began or time.monotonic()
            if time.monotonic() - began > _AFTER and _showing.acquire(blocking=False):
                show = start()

    is_terminal = getattr(sys.stderr, "isatty", bool)()
    with ExitStack() as stack:
        yield update
