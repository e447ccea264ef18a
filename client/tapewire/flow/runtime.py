"""The functions that rewritten code calls. On untraced values they do what Python does."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from tapewire.errors import NeedsValue
from tapewire.flow import builtins, iterables, joins
from tapewire.flow.branches import Branch, chosen
from tapewire.flow.builtins import resolved, truth
from tapewire.flow.callees import Callees
from tapewire.flow.loops import ForLoop, Loop
from tapewire.flow.regions import Block
from tapewire.flow.unbound import explanation
from tapewire.pystate.local_arrays import holds_traced
from tapewire.syntax import Outline
from tapewire.tracer.packages import package_of
from tapewire.tracer.primitives import is_traced
from tapewire.tracer.python_numbers import PythonNumber
from tapewire.tracer.rolling import Abandon, FlowState, Rolling
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.trace import context

Thunk = Callable[[], Any]
_callees = Callees(sys.modules[__name__])
callee, rewritten_code = _callees.convert, _callees.code


def converting(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that Tapewire is given, so that it is rewritten whenever a trace calls it."""

    @functools.wraps(f, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        return callee(f)(*args, **kwargs)

    return converted


class _Decided:
    """The controller of an `if` whose condition Python knows."""

    def __init__(self, outcome: bool) -> None:
        self.runs_true_side, self.runs_false_side = outcome, not outcome

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        pass


_DECIDED = {outcome: _Decided(outcome) for outcome in (True, False)}


def branch(test: Any, outline: Outline, scope: Thunk) -> Branch | _Decided:
    if type(flag := truth(test)) is bool:
        return _DECIDED[flag]
    return Branch(flag, [Block(scope, sys._getframe(1).f_code, outline)] * 2)


def for_loop(items: Any, outline: Outline, scope: Thunk) -> ForLoop:
    return ForLoop(Block(scope, sys._getframe(1).f_code, outline), items)


def while_loop(outline: Outline, scope: Thunk) -> Loop:
    return Loop(Block(scope, sys._getframe(1).f_code, outline))


def iterable(function: Any, /, *args: Any, **options: Any) -> Any:
    """Make the call in a `for` statement's header."""
    items = None if context.trace is None else iterables.described(function, *args, **options)
    if items is not None:
        items.plain = lambda: function(*map(iterables.plain, args), **options)
        return items
    result = callee(function)(*map(iterables.plain, args), **options)
    parts = args[:1] if function is enumerate else args
    is_plain = function in (enumerate, zip, reversed) and all(map(iterables.is_repeatable, parts))
    return iterables.Repeatable(result) if is_plain else result


def negation(x: Any) -> Any:
    return truth(x) ^ True


def choice(test: Any, if_true: Thunk, if_false: Thunk) -> Any:
    if type(flag := truth(test)) is bool:
        return if_true() if flag else if_false()
    return chosen(flag, if_true, if_false)


def both(first: Any, second: Thunk) -> Any:
    """`first and second()`."""
    if type(flag := truth(first)) is bool:
        return second() if flag else first
    return chosen(flag, second, (lambda: False) if kind_of(first) is bool else (lambda: first))


def either(first: Any, second: Thunk) -> Any:
    """`first or second()`."""
    if type(flag := truth(first)) is bool:
        return first if flag else second()
    return chosen(flag, (lambda: True) if kind_of(first) is bool else (lambda: first), second)


def identical(a: Any, b: Any) -> Any:
    """`a is b`."""
    if a is b or context.trace is None:
        return a is b
    if PythonNumber in (type(a), type(b)) and kind_of(a) is kind_of(b):
        return a == b
    merged = context.trace.shared.flow.merged
    if (id(a) in merged or id(b) in merged) and None not in (joins.kind(a), joins.kind(b)):
        raise NeedsValue("an `if` or a loop decides which array this is, so `is` cannot tell")
    return False


def contained(x: Any, collection: Any) -> Any:
    """`x in collection`."""
    is_scalar = is_traced(x) and (kind_of(x) or not x.ndim)
    if (
        is_scalar
        and type(collection) in (tuple, list, set, frozenset)
        and all(map(kind_of, collection))
    ):
        return functools.reduce(operator.or_, [truth(x == y) for y in collection], False)
    if is_traced(array := resolved(collection)) and not kind_of(array):
        return truth((array == x).any())
    return x in collection


class _Indexable:
    """An ndarray from outside the function, for the moment at which it is indexed."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        parts = [*map(resolved, index if type(index) is tuple else (index,))]
        is_needed = holds_traced(parts, counts_arguments=False) and joins.kind(self._array)
        return (joins.from_outside(self._array) if is_needed else self._array)[index]


def indexable(x: Any) -> Any:
    return _Indexable(x) if type(x) is np.ndarray and context.trace is not None else x


class _Shown:
    def __format__(self, spec: str) -> str:
        return "<traced>"

    __repr__ = __str__ = lambda self: "<traced>"


def shown(x: Any) -> Any:
    """A value in the message of an exception that the def will raise."""
    return _Shown() if is_traced(resolved(x)) else x


def interpolated(template: Any, values: Any) -> Any:
    """`template % values`, in the message of an exception that the def will raise."""
    is_unknown = type(template) is str and any(
        is_traced(resolved(x)) for x in joins.split(values)[0]
    )
    return template if is_unknown else template % values


def type_of(function: Any, x: Any) -> Any:
    """A call with one argument of something named `type`."""
    return builtins.type_of(x) if function is type and context.trace else callee(function)(x)


def subject(value: Any) -> Any:
    """What a `match` looks at. Its patterns would not see through a stand-in."""
    leaves = joins.split(value)[0] if context.trace is not None else []
    if PythonNumber in map(type, leaves):
        raise NeedsValue("`match` needs the value of a traced number; use `if`")
    builtins.inspect(*leaves)
    return value


class catching:
    """The body of a `try` that has handlers."""

    def __enter__(self) -> None:
        self._trace = context.trace
        if self._trace is not None:
            if self._trace.rolling is not Rolling.NO:
                raise Abandon("it catches exceptions")
            self._trace.shared.flow.catching += 1
            self._trace.shared.flow.may_catch += 1

    def __exit__(
        self, kind: object, error: BaseException | None, trail: TracebackType | None
    ) -> None:
        if self._trace is not None:
            self._trace.shared.flow.catching -= 1
            self._trace.shared.flow.may_catch -= 1
        if refusal := explanation(error):
            raise refusal from None


class _Managed:
    """A context manager that may swallow an exception."""

    def __init__(self, manager: Any, flow: FlowState) -> None:
        self._manager, self._flow = manager, flow
        self._block = (
            catching() if type(manager) is contextlib.suppress else contextlib.nullcontext()
        )

    def __enter__(self) -> Any:
        self._block.__enter__()
        entered = callee(self._manager.__enter__)()
        self._flow.may_catch += 1
        return entered

    def __exit__(self, *details: Any) -> Any:
        self._flow.may_catch -= 1
        self._block.__exit__(*details)
        return callee(self._manager.__exit__)(*details)


def managed(manager: Any) -> Any:
    """The manager of a `with` statement."""
    kind, trace = type(manager), context.trace
    generator = getattr(manager, "gen", None) if kind.__module__ == "contextlib" else None
    frame = getattr(generator, "gi_frame", None)
    package = package_of(kind.__module__ if frame is None else frame.f_globals.get("__name__"))
    if trace is None or package in ("tapewire", "numpy") or not hasattr(kind, "__exit__"):
        return manager
    return _Managed(manager, trace.shared.flow)
