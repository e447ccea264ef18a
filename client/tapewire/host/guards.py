"""Checks that what a trace read from Python's state is still the same."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.core.keys import static_key
from tapewire.core.scalars import Scalar
from tapewire.core.tensor import Tensor
from tapewire.core.values import host_array

MISSING: Any = object()
Reader = Callable[[Any, Any], Any]


def weakly(value: Any) -> Callable[[], Any]:
    """A cached trace must not keep a model alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Labels(NamedTuple):
    """A container's length, and a dict's keys in order."""

    length: int
    keys: tuple[Any, ...]


def _value_key(value: Any) -> Hashable | None:
    """For what may be replaced by an equal object without harm."""
    kind: Any = type(value)
    if kind is Labels:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, Scalar):  # hashing one would ask for its value
        return None
    is_value = kind.__hash__ not in (None, object.__hash__) and tree.children(value) is None
    return static_key(value) if is_value else None


class Guard:
    """`read(holder, slot)` gave `value` when the trace was made."""

    __slots__ = (
        "_holder",
        "_key",
        "_read",
        "_slot",
        "_value",
        "is_element",
        "label",
        "place",
        "was_empty",
        "was_tensor",
    )

    def __init__(
        self, read: Reader, holder: Any, slot: Any, value: Any, label: str, is_element: bool
    ) -> None:
        self.is_element = is_element
        self._read, self._holder, self._slot, self.label = read, weakly(holder), slot, label
        self._key = _value_key(value)
        self._value = weakly(value) if self._key is None else lambda: value
        self.place = (read, id(holder), slot)
        self.was_empty, self.was_tensor = (
            value is None or value is MISSING,
            isinstance(value, Tensor),
        )

    def holds(self) -> bool:
        if (holder := self._holder()) is None:
            return False
        now = self._read(holder, self._slot)
        if now is self._value():
            return now is not None or self.was_empty
        return self._key is not None and _value_key(now) == self._key

    def has_grown(self) -> bool:
        return type(self._key) is Labels and len(self._holder()) > self._key.length

    def may_return(self) -> bool:
        """Whether a trace is worth keeping after this fails: a flag may well be set back."""
        return self._holder() is not None and (self._key is not None or self.was_empty)


class ArrayGuard:
    """A host array's contents are built into a trace."""

    __slots__ = ("_array", "_copy", "label", "place")
    was_empty = is_element = False

    def __init__(self, array: Any, label: str) -> None:
        self._array, self._copy, self.label = array, self._contents(array), label
        self.place = (ArrayGuard, id(array), None)

    @classmethod
    def _contents(cls, x: Any) -> tuple[Any, ...]:
        if isinstance(x, np.ndarray):
            return x.shape, x.dtype, x.tobytes()
        if hasattr(type(x), "detach"):  # PyTorch's
            return cls._contents(host_array(x.detach().cpu()))
        if x.ndim == 2:  # a frame of pandas
            return tuple((name, cls._contents(column)) for name, column in x.items())
        array = np.asarray(x)
        return (repr(array.tolist()),) if array.dtype.hasobject else cls._contents(array)

    def holds(self) -> bool:
        return self._contents(self._array) == self._copy

    def may_return(self) -> bool:
        return False


def is_foreign_array(value: Any) -> bool:
    """Whether it is another library's, and can be changed in place."""
    kinds = [("torch", "Tensor"), ("pandas", "Series"), ("pandas", "DataFrame")]
    return any(isinstance(value, getattr(sys.modules.get(x), name, ())) for x, name in kinds)


class Alive(NamedTuple):
    """An argument whose `id` is in the trace's key has not been collected."""

    reference: Callable[[], Any]
    label: str

    def holds(self) -> bool:
        return self.reference() is not None

    def may_return(self) -> bool:
        return False


class Spent(NamedTuple):
    """The function changes what it reads, so its trace is good for one call."""

    label: str

    def holds(self) -> bool:
        return False

    def may_return(self) -> bool:
        return False


Check = Guard | ArrayGuard | Alive | Spent


def first_broken(checks: Sequence[Check]) -> Check | None:
    for check in checks:
        if not check.holds():
            return check
    return None


def is_opaque(value: Any) -> bool:
    """Whether nothing inside it can change what a trace records."""
    return value is None or isinstance(
        value, Tensor | Scalar | str | bytes | int | float | np.generic
    )
