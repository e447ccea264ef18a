"""Cache keys for the arguments that are not arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tapewire.core.numbers import number_key


def static_key(leaf: Any) -> Hashable | None:
    """Equal only for leaves of one type and value. None for what has no value to go by."""
    kind: Any = type(leaf)
    if kind is float:
        return number_key(leaf)
    if kind is complex:
        return kind, number_key(leaf.real), number_key(leaf.imag)
    if isinstance(leaf, np.generic):
        return leaf.dtype, leaf.tobytes()
    if kind is slice or kind is set or kind is frozenset:
        parts = [*map(static_key, (leaf.start, leaf.stop, leaf.step) if kind is slice else leaf)]
        return None if None in parts else (kind, *parts)
    try:
        hash(leaf)
    except TypeError:
        return None
    return kind, leaf
