"""The built-in and NumPy functions that rewritten code calls differently on traced values.

Each takes the original function first, and calls it if nothing is traced.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from tapewire.errors import InvalidValue, NeedsValue
from tapewire.flow import joins
from tapewire.flow.branches import chosen
from tapewire.flow.output import print_
from tapewire.numpy_api.conversion import asarray
from tapewire.numpy_api.ragged import Ragged
from tapewire.pystate.bodies import forbid_side_effects
from tapewire.pystate.local_arrays import TraceLocalArray, holds_traced, local_for
from tapewire.remote import sites
from tapewire.tracer.primitives import bind, current, is_traced, tensor
from tapewire.tracer.python_numbers import PythonNumber, as_python, converted, extreme
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.tensor import Tensor


def resolved(x: Any) -> Any:
    return x._resolve() if type(x) is TraceLocalArray else x


def truth(x: Any) -> Any:
    """`bool(x)`, which is traced if `x` is."""
    if x is True or x is False:
        return x
    return converted(bool, resolved(x)) if is_traced(resolved(x)) else bool(x)


def to_number(kind: type, *args: Any, **options: Any) -> Any:
    """`bool(x)`, `int(x)`, `float(x)` or `complex(x, y)`."""
    given = [*map(resolved, args)]
    if options or not any(map(is_traced, given)):
        return kind(*args, **options)
    if kind is complex and len(given) == 2:
        return PythonNumber(bind("complex", *[tensor(to_number(float, x)) for x in given]))
    if len(given) != 1:
        return kind(*args)
    return _noting_floats(converted(kind, given[0]), given[0])


def _noting_floats(number: Any, source: Any) -> Any:
    """Note a Python float that was made of an array, through which no gradient may pass."""
    if kind_of(number) in (float, complex) and not kind_of(source):
        current().floats[current().name(number._tensor)] = sites.here()
    return number


def item(method: Any, *index: Any) -> Any:
    """`x.item()`."""
    x = method.__self__
    if index or not is_traced(x):
        return method(*index)
    return _noting_floats(as_python(x), x)


def rounded(function: Any, *args: Any, **options: Any) -> Any:
    """`round(x)`, which gives a Python int."""
    if len(args) != 1 or options or not isinstance(x := args[0], Tensor) or not is_traced(x):
        return function(*args, **options)
    return converted(int, np.rint(x) if x.dtype.kind not in "biu" else x)


def to_scalar(kind: type, *args: Any) -> Any:
    """`np.float32(x)` and its like."""
    return asarray(args[0], kind).copy() if holds_traced(args) and len(args) == 1 else kind(*args)


def buffer(kind: type, *args: Any, **options: Any) -> Any:
    """`np.ndarray(shape)`, as an array that can take traced values."""
    array = kind(*args, **options)
    if array.base is not None or joins.kind(array) is None:
        return array
    array[...] = 0
    return local_for(array, current())


def with_lists(function: Any, *args: Any, **options: Any) -> Any:
    """A ufunc, whose operands may be lists of traced values."""
    operands = [asarray(x) if type(x) in (list, tuple) and holds_traced(x) else x for x in args]
    return function(*operands, **options)


def array_method(method: Any, *args: Any, **options: Any) -> Any:
    """A method of an ndarray that only reads it, such as `W.dot(x)`."""
    if holds_traced(([*map(resolved, args)], options)):
        method = getattr(asarray(method.__self__), method.__name__)
    return method(*args, **options)


def _beats(choose: Any, new: Any, best: Any) -> Any:
    """Whether `max` or `min` takes `new` in place of `best`. Tuples compare item by item."""
    if type(new) is type(best) is tuple and len(new) == len(best) and holds_traced((new, best)):
        wins: Any = False
        for a, b in reversed([*zip(new, best, strict=True)]):
            wins = _beats(choose, a, b) | (truth(a == b) & wins)
        return wins
    return truth(new > best if choose is max else new < best)


def _either(wins: Any, new: Any, best: Any) -> Any:
    if type(wins) is bool:
        return new if wins else best
    kind = joins.kind(best)
    if (
        kind
        and kind == joins.kind(new)
        and not (kind.python or kind.type.shape or kind.is_zero_dim)
    ):
        return np.where(wins, new, best)
    return chosen(wins, lambda: new, lambda: best)


def _better(choose: Any, best: Any, new: Any, wins: Any) -> Any:
    """One step of `max` or `min`. Of two ints, the result's range is known."""
    if type(wins) is not bool and kind_of(best) is int and kind_of(new) is int:
        return extreme(choose, as_python(best), as_python(new))
    return _either(wins, new, best)


def _of_vector(choose: Any, x: Any) -> Any:
    """`max(x)` or `min(x)`. A NaN wins only by being first."""
    is_nan = x != x
    if x.dtype.kind not in "biu":
        candidates = np.where(is_nan, -np.inf if choose is max else np.inf, x)
        return x[
            np.where(
                is_nan[0], 0, np.argmax(candidates) if choose is max else np.argmin(candidates)
            )
        ]
    return x.max() if choose is max else x.min()


def best_of(choose: Any, *args: Any, **options: Any) -> Any:
    """`max` or `min`."""
    key = options.get("key")
    if (
        not args
        or not options.keys() <= {"key", "default"}
        or (len(args) > 1 and "default" in options)
    ):
        return choose(*args, **options)
    only = resolved(args[0]) if len(args) == 1 else None
    if (
        isinstance(only, Tensor)
        and is_traced(only)
        and only.ndim == 1
        and key is None
        and only.size != 0
    ):
        return _of_vector(choose, only)
    best = best_key = missing = object()
    for new in args if len(args) > 1 else args[0]:
        new_key = new if key is None else key(new)
        if best is missing:
            best, best_key = new, new_key
        elif key is None:
            best = _better(choose, best, new, _beats(choose, new, best))
        else:
            wins = _beats(choose, new_key, best_key)
            best, best_key = _either(wins, new, best), _either(wins, new_key, best_key)
    return choose((), **options) if best is missing else best


def any_or_all(function: Any, iterable: Any, /) -> Any:
    """`any` or `all`. After the first traced item, the rest are all computed."""
    iterable, decisive = resolved(iterable), function is any
    if type(iterable) is Ragged or (isinstance(iterable, Tensor) and is_traced(iterable)):
        if iterable.ndim != 1:
            raise InvalidValue(f"{function.__name__}() takes a vector; use np.{function.__name__}")
        return truth(iterable.any() if decisive else iterable.all())
    iterator = iter(iterable)
    for x in iterator:
        if (flag := truth(x)) is decisive:
            return decisive
        if type(flag) is not bool:
            is_expression = type(iterable) is GeneratorType and iterable.__name__ == "<genexpr>"
            if not (is_expression or isinstance(iterable, list | tuple)):
                raise NeedsValue(
                    f"a traced value decides how many items {function.__name__}() takes from this "
                    "iterator; make a list of it"
                )
            rest = forbid_side_effects(list, f"the generator in {function.__name__}()")(iterator)
            return functools.reduce(
                operator.or_ if decisive else operator.and_, map(truth, rest), flag
            )
    return not decisive


def length(function: Any, x: Any, /) -> Any:
    return x.shape[0] if type(x) is Ragged else function(x)


def inspect(*values: Any) -> None:
    """Note that Python asks what kind of object these are, which rolling must not change."""
    for x in values:
        if type(x) in (Tensor, Ragged):
            current().note_inspection(x._values if type(x) is Ragged else x)


def inspecting(function: Any, *args: Any, **options: Any) -> Any:
    inspect(*args[:1])
    return function(*args, **options)


def type_of(x: Any, /) -> Any:
    inspect(x)
    return x._kind if type(x) is PythonNumber else type(x)


def is_instance(function: Any, x: Any, kinds: Any, /) -> Any:
    answer = function(x, kinds)
    if type(x) in (Tensor, Ragged) and answer != function(
        np.zeros((1,) * x.ndim, x.dtype)[()], kinds
    ):
        inspect(x)
    return answer


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((bool, int, float, complex), to_number),
    **dict.fromkeys((max, min), best_of),
    **dict.fromkeys((any, all), any_or_all),
    **{x: to_scalar for x in np.sctypeDict.values() if issubclass(x, np.number | np.bool_)},
    np.ndarray: buffer,
    round: rounded,
    len: length,
    isinstance: is_instance,
    print: print_,
    **dict.fromkeys((np.isscalar, np.iterable, hasattr), inspecting),
}
