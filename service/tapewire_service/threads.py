"""Threads that are used again. One takes time to start, and CUDA makes its handles for each."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

_IDLE = 60.0  # seconds, after which one ends
_lock = threading.Lock()
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_IDLE)
        except queue.Empty:
            with _lock:
                if inbox in _idle:
                    _idle.remove(inbox)
                    return
        else:
            work()
            del work
            with _lock:
                _idle.append(inbox)


def start(work: Callable[[], None]) -> None:
    """At once: it never waits for other work to end, and never holds up the process's exit."""
    with _lock:
        inbox = _idle.pop() if _idle else None
    if inbox is None:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="tapewire-work", daemon=True).start()
    inbox.put(work)
