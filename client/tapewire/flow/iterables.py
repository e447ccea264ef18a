"""What a `for` can be rolled over: ranges, arrays, and `enumerate`, `zip` and `reversed`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np

from tapewire.errors import InvalidType, InvalidValue
from tapewire.flow.joins import from_outside
from tapewire.ir import dtypes
from tapewire.pystate.local_arrays import TraceLocalArray
from tapewire.tracer.primitives import as_int, is_traced
from tapewire.tracer.python_numbers import as_python, extreme, facts_of, with_pins
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.tensor import Tensor

ENDLESS = 2**40
"""The count of a loop that only a `break` ends."""


class Items:
    """A sequence with `count` items, of which `at` gives one. Both may be traced.

    If the count is traced it may be negative, which means no items.
    """

    def __init__(self, count: Any, at: Callable[[Any], Any]) -> None:
        if is_traced(count) and (facts := facts_of(count)).low == facts.high:
            count = facts.low
        self.count, self.at = count, at
        self.plain: Callable[[], Any] = tuple
        """A function that makes the object that Python would have had in its place."""


class Repeatable:
    """An `enumerate`, a `zip` or a `reversed` of collections, which nothing else refers to."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


def plain(x: Any) -> Any:
    """The object that Python would have had for `x`."""
    return x.plain() if type(x) is Items else iter(x) if type(x) is Repeatable else x


def is_repeatable(iterable: Any) -> bool:
    """Whether taking more items from an iterable than Python would does no harm."""
    if isinstance(iterable, Items | Repeatable | Tensor | np.ndarray):
        return True
    return isinstance(iterable, Sized) and type(iterable).__module__ in ("builtins", "collections")


def _stepping(start: Any, step: int, count: Any) -> Items:
    def at(k: Any) -> Any:
        offset = k if step == 1 else k * step
        return offset if type(start) is int and start == 0 else offset + start

    return Items(count, at)


def _integer(x: Any) -> Any:
    if not is_traced(x):
        return as_int(x)
    if kind_of(x) not in (int, bool) and (kind_of(x) or x.ndim or x.dtype.kind not in "iu"):
        raise InvalidType(f"{x!r} cannot be interpreted as an integer")
    return with_pins(as_python(x)) + 0


def _range(*given: Any) -> Items:
    start, stop = (0, _integer(given[0])) if len(given) == 1 else map(_integer, given[:2])
    step = as_int(given[2]) if len(given) == 3 else 1
    if step == 0:
        raise InvalidValue("range() arg 3 must not be zero")
    distance = stop - start if step > 0 else start - stop
    return _stepping(start, step, distance if abs(step) == 1 else -(-distance // abs(step)))


def items_of(iterable: Any) -> Items | None:
    """Describe an iterable, or return None if a loop over it cannot be rolled."""
    kind = type(iterable)
    if kind is Items:
        return iterable  # type: ignore[no-any-return]
    if kind is range:
        count = max(-((iterable.start - iterable.stop) // iterable.step), 0)
        return _stepping(iterable.start, iterable.step, count)
    is_array = kind in (np.ndarray, TraceLocalArray) or isinstance(iterable, Tensor)
    if not is_array or not iterable.ndim or iterable.dtype not in dtypes.NAME:
        return None

    def at(k: Any) -> Any:
        return (from_outside(iterable) if kind is np.ndarray and is_traced(k) else iterable)[k]

    return Items(as_python(iterable.shape[0]), at)


def described(function: Any, *args: Any, **options: Any) -> Items | None:
    """Describe the result of the call in a `for` statement's header, if it can be rolled over."""
    if function is range and not options and 0 < len(args) <= 3 and any(map(is_traced, args)):
        return _range(*args)
    if function is itertools.count and not options and all(type(x) is int for x in args):
        return _stepping(args[0] if args else 0, args[1] if len(args) > 1 else 1, ENDLESS)
    parts = [x for x in map(items_of, args[:1] if function is enumerate else args) if x is not None]
    if function is enumerate and parts and len(args) + len(options) <= 2:
        first = options.get("start", args[1] if len(args) == 2 else 0)
        if type(first) is int and options.keys() <= {"start"}:
            return Items(parts[0].count, lambda k: (k + first, parts[0].at(k)))
    elif function is reversed and len(parts) == len(args) == 1:
        return Items(parts[0].count, lambda k: parts[0].at(parts[0].count - 1 - k))
    elif function is zip and parts and len(parts) == len(args) and options.keys() <= {"strict"}:
        counts = [x.count for x in parts]
        if not options.get("strict") or len({facts_of(x).form for x in counts}) == 1:
            count = functools.reduce(functools.partial(extreme, min), counts)
            return Items(count, lambda k: tuple([x.at(k) for x in parts]))
    return None
