"""Having glibc reuse the memory of large arrays, which it would otherwise map afresh for each.

Faulting a page in costs several times what a kernel takes to fill it. Elsewhere these do nothing.
"""

from __future__ import annotations

import ctypes
import platform

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def retain_freed_memory() -> None:
    """Best called before any thread starts: only the first thread's arena grows without limit."""
    if _libc is not None:
        for option, value in (_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1):
            _libc.mallopt(option, value)


def release_freed_memory() -> None:
    if _libc is not None:
        _libc.malloc_trim(0)
