"""Finding the Python state that a function can read: its closure, its globals, and what they hold.

This goes by the names in its code, and in the code that it can reach. An attribute is checked if
any of that code mentions its name, so a log kept on the same object causes no retrace.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from tapewire import tree
from tapewire.core.keys import static_key
from tapewire.errors import Error
from tapewire.host.bytecode import mentions
from tapewire.host.guards import (
    MISSING,
    ArrayGuard,
    Guard,
    Labels,
    Reader,
    is_foreign_array,
    is_opaque,
)
from tapewire.host.packages import is_users, package_of

MAX_CHECKS = 10_000
_REFLECTIVE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
_NEVER_TRACED = {"__init__", "__new__", "__post_init__", "__repr__", "__str__", "__del__"}


def _cell(cell: CellType, _: None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _entry(mapping: dict[Any, Any], key: Any) -> Any:
    return dict.get(mapping, key, MISSING)


def _element(sequence: Any, index: int) -> Any:
    return sequence[index] if index < len(sequence) else MISSING


def _labels(container: Any, _: None) -> Labels:
    return Labels(len(container), (*container,) if isinstance(container, dict) else ())


def _members(collection: set[Any], _: None) -> Any:
    return frozenset(map(static_key, collection))


def _attribute(holder: Any, name: str) -> Any:
    """What is stored under the name. No property or `__getattr__` runs."""
    is_class = isinstance(holder, type)
    if not is_class and name in (own := _namespace(holder)):
        return own[name]
    for kind in (holder if is_class else type(holder)).__mro__:
        if (found := kind.__dict__.get(name, MISSING)) is not MISSING:
            if type(found) is MemberDescriptorType and not is_class:
                return getattr(holder, name, MISSING)
            return found
    return MISSING


def _namespace(holder: Any) -> Any:
    try:
        own = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    if "_parameters" in own and isinstance(
        holder, getattr(sys.modules.get("torch.nn"), "Module", ())
    ):
        return ChainMap(own, own["_parameters"], own["_buffers"], own["_modules"])
    return own


class Reach:
    def __init__(self, f: Callable[..., Any], arguments: Iterable[tuple[Any, str]]) -> None:
        self.checks: dict[Any, Guard | ArrayGuard] = {}
        self.arrays: list[tuple[np.ndarray[Any, Any], str]] = []
        self.unchecked: str | None = None
        """Where the search gave up, if it did."""
        self.home = package_of(getattr(f, "__module__", None))
        self.generators: list[tuple[str, Callable[[], bool]]] = []
        """Sources of random numbers, each with a test of whether it has drawn since."""
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.consulted: set[str] = set()
        self.seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._strings: set[str] = set()
        self._objects: list[tuple[Any, str, set[str]]] = []  # with the attributes not yet checked
        self._queue = deque([(f, getattr(f, "__name__", "the function")), *arguments])
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            self._follow_attributes()

    def _note_generator(self, state: Callable[[], Any], label: str) -> None:
        before = pickle.dumps(state())
        self.generators.append((label, lambda: pickle.dumps(state()) != before))

    def _guard(self, read: Reader, holder: Any, slot: Any, label: str) -> None:
        if len(self.checks) >= MAX_CHECKS:
            self.unchecked = self.unchecked or label
            return
        value = read(holder, slot)
        guard = Guard(read, holder, slot, value, label, is_element=read is _element)
        self.checks[guard.place] = guard
        if read not in (_members, _labels):
            self._queue.append((value, label))

    def _visit(self, value: Any, label: str) -> None:
        if type(value) in tree.STAND_INS:
            value = value._array
        if is_opaque(value) or value is MISSING or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if _may_change(value):
                guard = ArrayGuard(value, label)
                self.checks[guard.place] = guard
                self.arrays.append((value, label))
        elif is_foreign_array(value):
            with contextlib.suppress(Error, TypeError, RuntimeError):  # no trace can read it either
                guard = ArrayGuard(value, label)
                self.checks[guard.place] = guard
        elif (
            isinstance(value, np.random.Generator | np.random.RandomState)
            or type(value) is random.Random
        ):
            self._note_generator(lambda: value, label)
        elif isinstance(value, BuiltinMethodType):
            self._queue.append((value.__self__, label))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += [(value.__func__, label), (value.__self__, "self")]
        elif isinstance(value, functools.partial):
            self._queue += [(x, label) for x in (value.func, value.args, value.keywords)]
        elif isinstance(value, property):
            self._queue.append((value.fget, label))
        else:
            self._visit_container(value, label)
            self._visit_object(value, label)

    def _visit_function(self, f: FunctionType) -> None:
        code = f.__code__
        for name, cell in zip(code.co_freevars, f.__closure__ or (), strict=True):
            self._guard(_cell, cell, None, name)
        if is_users(f.__globals__.get("__name__"), self.home):
            found = mentions(code)
            self._names |= found.names
            self._strings |= found.strings
            self.consulted |= found.consulted
            self._queue += [(sys.modules.get(name), name) for name in found.imports]
            for name in dict.fromkeys(found.globals):
                if name in f.__globals__:
                    self.globals.append((f.__globals__, name))
                    self._guard(_entry, f.__globals__, name, name)
            defaults = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
            self._queue += [(x, f"a default of {f.__name__}") for x in defaults]
            self._objects.append((f, f.__name__, {*f.__dict__} - {"__wrapped__"}))

    def _visit_container(self, value: Any, label: str) -> None:
        if isinstance(value, tuple):
            self._queue += [(x, f"{label}[{i}]") for i, x in enumerate(value)]
        elif isinstance(value, set):
            self._guard(_members, value, None, label)
        elif isinstance(value, dict | list | deque):
            self._guard(_labels, value, None, label)
            read = _entry if isinstance(value, dict) else _element
            for slot in [*value] if isinstance(value, dict) else range(len(value)):
                self._guard(read, value, slot, f"{label}[{slot!r}]")

    def _visit_object(self, value: Any, label: str) -> None:
        if isinstance(value, ModuleType):
            if is_users(value.__name__, self.home):
                self._objects.append((value, label, {*vars(value)}))
            return
        is_class = isinstance(value, type)
        if isinstance(value, classmethod | staticmethod):
            self._queue.append((value.__func__, label))
        elif not is_class and (inner := _namespace(value).get("__wrapped__")) is not None:
            self._queue += [(inner, label), (_namespace(value).get("_receiver"), "self")]
        kinds = (value if is_class else type(value)).__mro__
        if package_of(kinds[0].__module__) in ("tapewire", "numpy", "logging"):
            return
        names = set() if is_class else {*_namespace(value)}
        if isinstance(value, UserDict | UserList | ChainMap):
            self._names |= {"data", "maps"}
        for name, member in self._members_of(kinds):
            if not name.startswith("__"):
                names.add(name)
            elif name not in _NEVER_TRACED and callable(member):  # operators name no attribute
                self._queue.append((member, f"{label}.{name}"))
        self._objects.append((value, label, names))

    def _members_of(self, kinds: Iterable[type]) -> Iterator[tuple[str, Any]]:
        for kind in kinds:
            if is_users(kind.__module__, self.home):
                yield from vars(kind).items()

    def _follow_attributes(self) -> None:
        everything = not _REFLECTIVE.isdisjoint(self._names)
        for holder, label, left in self._objects:
            every = everything and not isinstance(holder, ModuleType)
            for name in sorted(left if every else left & self._names):
                left.remove(name)
                self._guard(_attribute, holder, name, f"{label}.{name}")
            if every and not isinstance(holder, type | FunctionType | dict | list | tuple):
                for name in sorted(self._strings):  # it may ask for one that is not there yet
                    if (_attribute, id(holder), name) not in self.checks:
                        self._guard(_attribute, holder, name, f"{label}.{name}")


def _may_change(array: np.ndarray[Any, Any]) -> bool:
    base = array.base
    return array.flags.writeable or (isinstance(base, np.ndarray) and _may_change(base))
