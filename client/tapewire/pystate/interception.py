"""Letting `np.zeros(n)`, `np.array([a, b])` and `math.sqrt(x)` take part in a trace.

NumPy does not dispatch these. So while any trace is active, the modules' class is swapped for one
whose attributes check who is asking: only a user's code, on a thread that is tracing, gets a
wrapper. An array that such code makes is one of `local_arrays`.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from tapewire import forks
from tapewire.errors import InvalidValue, OutOfRange
from tapewire.numpy_api.conversion import asarray
from tapewire.numpy_api.joining import JOINERS
from tapewire.pystate.bytecode import attribute_loads
from tapewire.pystate.local_arrays import apply_resolved, call_numpy, holds_traced, resolved
from tapewire.tracer import formulas
from tapewire.tracer.numbers import Number
from tapewire.tracer.packages import is_users
from tapewire.tracer.primitives import bind
from tapewire.tracer.python_numbers import PythonNumber, check, converted, formula_of
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.sizes import Weak
from tapewire.tracer.trace import context

_SAME_NAME = """sqrt cbrt exp exp2 expm1 log2 log10 log1p fabs fmod pow sin cos tan asin acos atan
atan2 sinh cosh tanh asinh acosh atanh copysign degrees radians isnan isinf isfinite"""
_MAY_OVERFLOW = frozenset({"exp", "exp2", "expm1", "sinh", "cosh"})
_MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "floor": lambda x: np.floor(x).astype(int),
    "ceil": lambda x: np.ceil(x).astype(int),
    "trunc": lambda x: x.astype(int),
    "erf": functools.partial(bind, "erf"),
    "erfc": functools.partial(bind, "erfc"),
    "lgamma": functools.partial(bind, "gammaln"),
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *xs: functools.reduce(np.hypot, xs, 0.0),
}


def _math(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a `math` function for the user's code. With a traced argument, it gives a stand-in."""
    args = resolved(args)
    if not holds_traced(args) or context.trace is None:
        return function(*args)
    if all(type(x) in (int, float) or (type(x) is Number and x._is_live()) for x in args):
        return context.trace.host.compute(function, args)
    values: Any = [asarray(x, float).reshape(()) for x in args]
    result = _MATH[function.__name__](*values)
    if not any(type(x) is PythonNumber for x in args):
        return Weak(result)
    if result.dtype.kind == "i":
        whole = PythonNumber(getattr(np, function.__name__)(values[0]))
        whole._formula = formulas.applied(function, formula_of(args[0]))
        return args[0] if kind_of(args[0]) is int else converted(int, whole)
    if result.dtype.kind == "f":
        is_finite = functools.reduce(np.logical_and, map(np.isfinite, values))
        error = OutOfRange if function.__name__ in _MAY_OVERFLOW else InvalidValue
        message = "math range error" if error is OutOfRange else "math domain error"
        check(np.isfinite(result) | ~is_finite, error, message, *args)
    return PythonNumber(result, None, formulas.applied(function, *map(formula_of, args)))


class _Joiner:
    """A wrapper of `np.r_`, `np.c_`, `np.mgrid` or `np.ogrid`, which take operands as an index."""

    def __init__(self, name: str) -> None:
        self._name, self.__wrapped__ = name, vars(np)[name]

    def __getitem__(self, index: Any) -> Any:
        def join(*parts: Any) -> Any:
            if self._name in JOINERS and holds_traced(parts):
                return JOINERS[self._name](*parts)
            return self.__wrapped__[parts if type(index) is tuple else parts[0]]

        return apply_resolved(join, index if type(index) is tuple else (index,), {}, None)


@functools.cache
def _wrappers() -> dict[ModuleType, dict[str, Any]]:
    """Return the wrapper of each intercepted function, by module and name."""

    def wrapping(module: ModuleType, wrapper: Any, names: Iterable[str]) -> dict[str, Any]:
        own = {name: getattr(module, name) for name in names}
        return {
            k: functools.update_wrapper(functools.partial(wrapper, f), f) for k, f in own.items()
        }

    def routines(module: ModuleType) -> list[str]:
        found = ((name, vars(module).get(name)) for name in module.__all__)
        return [k for k, x in found if callable(x) and not isinstance(x, np.ufunc | type)]

    found = {x: wrapping(x, call_numpy, routines(x)) for x in (np, np.linalg, np.fft)}
    found[np] |= {name: _Joiner(name) for name in ("r_", "c_", "mgrid", "ogrid")}
    return {**found, math: wrapping(math, _math, _MATH)}


@functools.cache
def _wrappers_by_id() -> dict[int, Any]:
    """Return the same wrappers, by the id of the function that each wraps."""
    return {id(x.__wrapped__): x for group in _wrappers().values() for x in group.values()}


def _attribute(name: str, wrapper: Any) -> property:
    """Make a module's property that gives `wrapper` to traced user code, and else the original."""

    def get(module: ModuleType) -> Any:
        value, trace = vars(module)[name], context.trace
        if trace is None or value is not wrapper.__wrapped__:
            return value
        # Compiled code would crash on a `TraceLocalArray`. It has no frame of its own, so check
        # that the Python frame above is itself loading this attribute.
        frame = sys._getframe(1)
        is_asked = attribute_loads(frame.f_code).get(frame.f_lasti) == name
        is_users_call = is_asked and is_users(frame.f_globals.get("__name__"), trace.shared.home)
        return wrapper if is_users_call else value

    return property(get, lambda module, value: vars(module).update({name: value}))


@functools.cache
def _intercepting_class(module: ModuleType) -> type:
    """Make the class that a module has during interception, with a property for each wrapper."""
    members: dict[str, Any] = {name: _attribute(name, x) for name, x in _wrappers()[module].items()}
    # With a `__getattr__`, Python 3.14 does not specialize a load so that it skips the properties.
    members["__getattr__"] = ModuleType.__getattribute__
    return type("module", (ModuleType,), {"__slots__": (), **members})


_lock = forks.lock()
_active: list[object] = []  # one item for each open `intercepting` block, on any thread
_imported: list[tuple[dict[str, Any], str, Any]] = []  # (globals, name, wrapper), to be undone


@contextmanager
def intercepting() -> Iterator[None]:
    """Intercept NumPy and `math` for the block. The last block to end restores the modules."""
    with _lock:
        _active.append(None)
        for module in _wrappers():
            if type(module) is ModuleType:
                module.__class__ = _intercepting_class(module)
    try:
        yield
    finally:
        with _lock:
            _active.pop()
            if not _active:
                for module in _wrappers():
                    if type(module) is _intercepting_class(module):
                        module.__class__ = ModuleType
            while _imported and not _active:
                namespace, name, wrapper = _imported.pop()
                original = wrapper.__wrapped__
                if namespace.get(name) is wrapper:
                    namespace[name] = original


def intercept_imported(namespace: dict[str, Any], names: Iterable[str]) -> None:
    """While intercepting, also wrap these globals, for `from numpy import zeros`."""
    by_id = _wrappers_by_id()
    with _lock:
        for name in names:
            if id(namespace.get(name)) in by_id:
                namespace[name] = by_id[id(namespace[name])]
                _imported.append((namespace, name, namespace[name]))


def unwrapped(value: Any) -> Any:
    """Return the original function if `value` is one of the wrappers, and else `value`."""
    original = (
        vars(value).get("__wrapped__") if type(value) in (functools.partial, _Joiner) else None
    )
    return original if _wrappers_by_id().get(id(original), _active) is value else value
