"""Locks that a forked child finds free. The thread that held one does not exist there."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


def in_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def lock() -> threading.RLock:
    _locks.add(new := threading.RLock())
    return new


class CachedProperty(cached_property[T]):
    """Python 3.11 computes one under a lock that all its instances share."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = lock()


def _free_all() -> None:
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # type: ignore[attr-defined]


in_child(_free_all)
