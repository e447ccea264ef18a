"""The Python state that a function can read, found as its code is about to run.

Each piece of the user's code brings its closure, the globals that it names, and the attributes
that it names on any object that has been found. A library that is handed an object may read all of
it. So a log that sits on the same object as the weights causes no retrace.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tapewire import tree
from tapewire.errors import Error
from tapewire.pystate import effects, holders
from tapewire.pystate.bytecode import Mentions, mentions
from tapewire.pystate.effects import Effect, Kind
from tapewire.pystate.guards import ArrayGuard, is_foreign_array
from tapewire.pystate.holders import MISSING, Access, Holder, Route
from tapewire.pystate.interception import intercept_imported, unwrapped
from tapewire.pystate.local_arrays import TraceLocalArray
from tapewire.pystate.referents import WRAPPERS, cached_results, parts_of, referent
from tapewire.remote.sites import Site
from tapewire.syntax import original_of
from tapewire.tracer.packages import is_users, package_of
from tapewire.tracer.scalars import Scalar
from tapewire.tracer.tensor import Tensor

MAX_OBJECTS = 20_000
"""The most objects to watch. Checking more would take about as long as running the Python."""
_LARGE_BYTES = 1 << 20
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_IMMUTABLE_VALUES = Scalar, np.generic, np.dtype, np.ufunc, PurePath, Fraction
_CACHED = type(functools.cache(len))
_METHODS = MethodType, BuiltinFunctionType, type(np.random.seed)
_IMMUTABLE = 1 << 8  # the flag of a class that is not written in Python

Substitute = Callable[[Holder, Any, Any], Any]
"""A function from a holder, a slot and its value to a stand-in for that value, or to MISSING."""


class Watched:
    """The base of Tapewire's own classes whose attributes are settings that a trace depends on.

    Tapewire's code is not observed, so every attribute of an instance counts as read.
    """


def is_opaque(value: Any) -> bool:
    """Whether a value is immutable, so that the search need not look inside it."""
    return type(value) in _PLAIN or value is MISSING or isinstance(value, _IMMUTABLE_VALUES)


class ReachableState:
    """A breadth-first search of the state that a function can read, which grows as code runs."""

    def __init__(
        self,
        f: Callable[..., Any],
        arguments: Iterable[tuple[Any, str]] = (),
        substitute: Substitute | None = None,
        keeps_copies: bool = False,
        skips_large: bool = False,
        opens_caches: bool = False,
    ) -> None:
        """Start from `f`, and from `arguments`, which are (object, label) pairs.

        With `keeps_copies`, `rewind_arrays` can undo what the function writes to host arrays.
        `skips_large` leaves large arrays unwatched, for a trace that will serve only one call.
        `opens_caches` watches the results that `functools.cache` holds too.
        """
        self._skips_large, self._opens_caches = skips_large, opens_caches
        self.home = package_of(getattr(f, "__module__", None))
        self.holders: dict[tuple[int, Access], Holder] = {}
        self.seen: dict[int, Any] = {}  # by id, every object that has been found
        self.arrays: list[ArrayGuard] = []
        self.functions: list[FunctionType] = []
        """The user's functions that it has found, and that have run."""
        self.effects: dict[Kind, Effect] = {}
        self.ran: dict[int, CodeType] = {}  # by id
        # The union of the `Mentions` of the user's code that has run.
        self.stored: set[str] = set()
        self.read: set[str] = set()
        self.counted: set[str] = set()
        self.is_reflective = self.asks_identity = self.has_arrays = False
        self.bool_test: Site | None = None
        """A function that has run with `is True` in it, and was not rewritten."""
        self.forbids_effects = False
        """Whether the code is to be abandoned just before it would have an effect."""
        self.caches: list[Any] = []  # the functions under `functools.cache`
        self.has_every_copy = True  # False once a large writable array has been skipped
        self._root, self._substitute, self._keeps_copies = f, substitute, keeps_copies
        self._seeded: set[str] = set()
        self._copies: list[tuple[ArrayGuard, Any]] = []
        self._may_draw = False  # whether code has run that may use a global generator
        self._shared_generators = [*effects.global_generators()]
        self._generators: list[tuple[effects.Generator, Route]] = []
        self._attributes: set[str] = set()
        self._sites: dict[str, Site] = {}
        self._objects: list[Holder] = []  # those whose slots are watched by name
        self._exposed: set[int] = set()  # the ids of the objects that a library has been given
        self._waiting: dict[int, list[FunctionType]] = {}  # by code that has not run yet
        self._accounted: set[int] = set()  # code whose functions are known, or made by the trace
        self._queue: deque[tuple[Any, str, Route]] = deque()
        self._queue.append((f, getattr(f, "__name__", "the function"), None))
        self._queue += [(value, label, None) for value, label in arguments]
        self._settle()

    # What the observer reports.

    def run_users(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Watch what a piece of the user's code names, just before it first runs."""
        if id(code) in self.ran:
            return
        own = original_of(code) or code  # what the user's function object holds
        self.ran[id(code)], self.ran[id(own)] = code, own
        self._watch_mentions(mentions(code), code, namespace)
        if original_of(code) is None and mentions(code).compares_with_a_bool:
            self.bool_test = Site(code.co_filename, code.co_firstlineno)
        if self._accounted.isdisjoint((id(own), id(code))) and {*code.co_freevars} - {"__class__"}:
            # Something that is not followed, such as a library's registry, holds this closure.
            closures = [x for x in gc.get_referrers(own) if type(x) is FunctionType]
            self._queue += [(x, code.co_name, None) for x in closures]
        self._run(own)
        self._run(code)

    def run_part(self, scope: FunctionType, code: CodeType, lines: range) -> None:
        """Watch what some lines of running code name. `scope` has the cells of their variables."""
        self.stored.update(scope.__code__.co_freevars)
        self._watch_mentions(mentions(code, lines), code, scope.__globals__)
        self._run(scope.__code__)

    def _watch_mentions(self, found: Mentions, code: CodeType, namespace: dict[str, Any]) -> None:
        self._accounted.update(id(x) for x in code.co_consts if type(x) is CodeType)
        for name, line in found.lines.items():
            self._sites.setdefault(name, Site(code.co_filename, line))
        self.stored |= found.stored
        self.read |= found.read
        self.counted |= found.counted
        self._may_draw |= not {"random", "torch"}.isdisjoint((*found.lines, *found.imports))
        if "fromfile" in found.lines:  # interception calls it, out of the observer's sight
            self._note(Kind.OUTSIDE, "np.fromfile", "fromfile")
        was_reflective = self.is_reflective
        new = found.attributes - self._attributes
        self.is_reflective |= found.is_reflective
        self._seeded |= found.seeded
        if "__class__" in found.stored:
            self._note(Kind.UNKNOWN, "__class__", "__class__")
        self._attributes |= new
        for holder in self._objects[:]:
            self._follow(holder, new if was_reflective == self.is_reflective else self._attributes)
        intercept_imported(namespace, found.globals)
        self._watch(self._holder(holders.GLOBALS, namespace, ""), found.globals)
        self._queue += [(sys.modules.get(name), name, name) for name in found.imports]
        self._settle()

    def _add_attributes(self, names: set[str]) -> None:
        self.read |= names
        self._attributes |= names
        for holder in self._objects[:]:
            self._follow(holder, names)

    def is_news(self, code: CodeType, given: Sequence[Any]) -> bool:
        """Whether `run_library` has anything to learn from this code or these arguments."""
        return id(code) not in self.ran or any(self._is_unexposed(x) for x in given)

    def run_library(self, code: CodeType, package: str, given: Sequence[Any]) -> None:
        """Watch all of the known objects that a library's function has been `given`."""
        self._may_draw |= package not in effects.PLUMBING and package != "numpy"
        self.ran[id(code)] = code
        self._run(code)
        for value in given:
            self._expose(value)

    def _run(self, code: CodeType) -> None:
        for f in self._waiting.pop(id(code), ()):
            self._open_function(f)
        self._settle()

    # What the trace asks at its end.

    def note_draws(self, is_certain: bool) -> None:
        """Record an effect for each random generator that has moved or has been seeded.

        Another thread may have moved a global one. So with `is_certain`, those count only if code
        has run that may draw from them.
        """
        shared = self._shared_generators if self._may_draw or not is_certain else []
        for generator, route in (*self._generators, *((x, "random") for x in shared)):
            # Seeding it again may leave it just where it was.
            if generator.has_moved() or route in self._seeded:
                self._note(Kind.DRAW, generator.label, route)
        if "torch" in self._seeded:
            self._note(Kind.DRAW, "torch.manual_seed", "torch")

    def rewind_arrays(self) -> None:
        for guard, copy in reversed(self._copies):
            if not guard.holds():
                guard.array[...] = copy

    def rewind_draws(self) -> None:
        shared = self._shared_generators if self._may_draw else []
        for generator in (*(x for x, _ in self._generators), *shared):
            generator.rewind()

    def has_new_cached_objects(self) -> bool:
        """Whether a cache has gained a result that could be changed unseen."""
        results = [x for cache in self.caches for x in cached_results(cache)]
        return any(
            id(x) not in self.seen and not is_opaque(x) and type(x) is not np.ndarray
            for x in results
        )

    def is_unread(self, name: str | None) -> bool:
        """Whether no code that has run can tell what this name's value is."""
        return name is not None and name not in self.read and not self.is_reflective

    # The search.

    def _note(self, kind: Kind, label: str, route: Route) -> None:
        self.effects.setdefault(kind, Effect(kind, label, self._sites.get(str(route))))

    def _holder(self, access: Access, subject: Any, label: str) -> Holder:
        if (key := (id(subject), access)) not in self.holders:
            self.holders[key] = Holder(access, subject, label)
        return self.holders[key]

    def _watch(self, holder: Holder, slots: Iterable[Any]) -> None:
        """Note what these slots hold, and put in a stand-in or queue the value for a visit."""
        now = holder.access.view(holder.subject)
        for slot in [x for x in slots if x not in holder.before]:
            value = holder.before[slot] = now.get(slot, MISSING)
            shown = MISSING if self._substitute is None else self._substitute(holder, slot, value)
            if shown is not MISSING:
                holder.shown[slot] = shown
                if shown is not value:
                    holder.access.put(holder.subject, slot, shown)
            elif not is_opaque(value):
                self._queue.append((value, holder.label_of(slot), holder.route_to(slot)))
            if holder.access is holders.MAPPING and not is_opaque(slot):
                self._queue.append((slot, f"a key of {holder.label}", None))

    def _watch_whole(self, holder: Holder) -> None:
        if not holder.is_whole:
            holder.is_whole = True
            self._watch(holder, holder.access.view(holder.subject))

    def _follow(self, holder: Holder, names: Iterable[str]) -> None:
        """Watch these attribute names on an object, or more if the code is reflective."""
        if holder.access is holders.GLOBALS and not is_users(holder.subject["__name__"], self.home):
            self._watch(holder, holder.subject.keys() & names)  # a library adds what it imports
        elif self.is_reflective and holder.access in (holders.ATTRIBUTES, holders.SLOTS):
            self._watch_whole(holder)
        elif self.is_reflective and holder.access is holders.CLASS:
            self._watch(holder, [*names, *(x for x in vars(holder.subject) if x[:1] != "_")])
        else:
            self._watch(holder, sorted(names))

    def _settle(self) -> None:
        """Visit all that is queued, and open each log that is now read, until nothing is left."""
        while True:
            while self._queue:
                self._visit(*self._queue.popleft())
            logs = [x for x in self.holders.values() if x.log_length is not None]
            if not (opened := [x for x in logs if not self._is_log(x)]):
                return
            for holder in opened:
                self._open_log(holder)

    def _is_log(self, holder: Holder) -> bool:
        """Whether the code that has run only appends to this list, and never reads it."""
        names = holder.names()
        return all(self.is_unread(x) and x not in self.counted for x in names)

    def _open_log(self, holder: Holder) -> None:
        """Watch a former log's old elements. Those appended since then count as a change."""
        length, holder.log_length, holder.is_whole = holder.log_length, None, True
        self._watch(holder, range(length or 0))

    def _is_unexposed(self, value: Any) -> bool:
        if type(value) in (tuple, list, dict) and id(value) not in self.seen:
            parts = value.values() if type(value) is dict else value
            return len(value) < 100 and any(self._is_unexposed_object(x) for x in parts)
        return self._is_unexposed_object(value)

    def _is_unexposed_object(self, value: Any) -> bool:
        return id(value) in self.seen and id(value) not in self._exposed

    def _expose(self, root: Any) -> None:
        """Watch all that can be reached from an object, which a library has been given."""
        stack = [root] if self._is_unexposed(root) else []
        while stack:
            value = stack.pop()
            if id(value) in self._exposed or is_opaque(value):
                continue
            if id(value) in self.seen:
                self._exposed.add(id(value))
            elif value is not root:
                continue
            if isinstance(value, tuple) or id(value) not in self.seen:
                stack += value.values() if type(value) is dict else value
            for access in (holders.ATTRIBUTES, holders.SLOTS, holders.container_access(value)):
                if access and (holder := self.holders.get((id(value), access))):
                    holder.routes.add(None)
                    if holder.log_length is None:
                        self._watch_whole(holder)
                    self._settle()
                    stack += holder.before.values()

    def _visit(self, value: Any, label: str, route: Route) -> None:
        if type(value) in weakref.ProxyTypes:
            value = referent(value)
        value = unwrapped(value._array if type(value) is TraceLocalArray else value)
        access = holders.container_access(value)
        if id(value) in self.seen:
            if access and (known := self.holders.get((id(value), access))):
                known.routes.add(route)
        elif len(self.seen) > MAX_OBJECTS:
            self._note(Kind.UNKNOWN, f"{label}, among over {MAX_OBJECTS:,} objects", route)
        elif not is_opaque(value):
            self.seen[id(value)] = value
            if access is not None:
                self._visit_container(self._holder(access, value, label), route)
            if type(value) not in (dict, list, set, deque):
                self._visit_other(value, label, route)

    def _visit_container(self, holder: Holder, route: Route) -> None:
        holder.routes.add(route)
        if type(holder.subject) is list and self._is_log(holder):
            holder.log_length = len(holder.subject)
        else:
            self._watch_whole(holder)

    def _visit_other(self, value: Any, label: str, route: Route) -> None:
        if isinstance(value, Tensor) or effects.is_standard_stream(value):
            return
        if isinstance(value, np.ndarray) or is_foreign_array(value):
            self._visit_array(value, label)
        elif (generator := effects.generator_of(value, label)) is not None:
            self._generators.append((generator, route))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value, label)
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) in (operator.attrgetter, operator.methodcaller):
            self._add_attributes({*".".join(map(str, value.__reduce__()[1])).split(".")})
        else:
            if type(value) is _CACHED:
                self.caches.append(value)
                results = cached_results(value) if self._opens_caches else []
                self._queue += [(x, f"a result of {label}", None) for x in results]
            if isinstance(value, _METHODS) and getattr(value, "__name__", None) == "seed":
                self._note(Kind.DRAW, label, route)
            self._queue += [(x, name, None) for x, name in parts_of(value, label)]
            self._visit_object(value, label, route)

    def _visit_array(self, array: Any, label: str) -> None:
        self.has_arrays = True
        if isinstance(array, np.ndarray) and is_users(type(array).__module__, self.home):
            self._visit_object(array, label, None)
        if self.forbids_effects and not isinstance(array, np.ndarray):  # no write could be undone
            self._note(Kind.UNKNOWN, label, None)
        if self._skips_large and type(array) is np.ndarray and array.nbytes > _LARGE_BYTES:
            self.has_every_copy &= not array.flags.writeable
            return
        with contextlib.suppress(Error, TypeError, RuntimeError):  # no trace can read it either
            self.arrays.append(ArrayGuard(array, label))
            if self._keeps_copies and type(array) is np.ndarray and array.flags.writeable:
                self._copies.append((self.arrays[-1], array.copy("K")))
        if isinstance(array, np.ndarray) and array.dtype == object:
            self._queue += [(x, label, None) for x in array.flat]

    def _visit_function(self, f: FunctionType) -> None:
        """Follow a function's closure once its code has run, or at once if it is Tapewire's."""
        self._accounted.add(id(f.__code__))
        if package_of(f.__globals__.get("__name__")) == "tapewire":
            for cell in f.__closure__ or ():
                self._queue.append((holders.CELL.get(cell, None), f.__name__, None))
            return
        if is_users(f.__globals__.get("__name__"), self.home) and vars(f).keys() - {"__wrapped__"}:
            self._add_object(holders.ATTRIBUTES, f, f.__name__)
        if id(f.__code__) in self.ran:
            self._open_function(f)
        else:
            self._waiting.setdefault(id(f.__code__), []).append(f)

    def _open_function(self, f: FunctionType) -> None:
        """Watch a function's closure and defaults. Of a library's, follow only callable cells."""
        cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        if not is_users(f.__globals__.get("__name__"), self.home):
            values = [(holders.CELL.get(cell, None), name) for name, cell in cells]
            self._queue += [(x, name, None) for x, name in values if callable(x)]
            return
        self.functions.append(f)
        if self.forbids_effects and any(x.__wrapped__ is f for x in self.caches):
            self._note(Kind.UNKNOWN, f"the cache of {f.__name__}", None)  # a miss cannot be undone
        for name, cell in cells:
            if name != "__class__":
                self._watch(self._holder(holders.CELL, cell, name), [None])
        if f is not self._root or not self._keeps_copies:  # a call passes those as arguments
            label = f"a default of {f.__name__}"
            self._queue += [(f.__defaults__, label, None), (f.__kwdefaults__, label, None)]

    def _visit_module(self, module: ModuleType, label: str) -> None:
        package = package_of(module.__name__)
        is_fixed = package in effects.PURE or package in effects.QUIET or package == "tapewire"
        if module is sys or not (is_fixed or effects.of_package(package) is Kind.OUTSIDE):
            self._add_object(holders.GLOBALS, vars(module), label)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_users(base.__module__, self.home):
                self.seen[id(base)] = base
                self._add_object(holders.CLASS, base, base.__name__)

    def _add_object(self, access: Access, subject: Any, label: str) -> Holder:
        holder = self._holder(access, subject, label)
        if holder not in self._objects:
            self._objects.append(holder)
            self._follow(holder, self._attributes)
        return holder

    def _visit_object(self, value: Any, label: str, route: Route) -> None:
        kind = type(value)
        package = package_of(kind.__module__)
        if isinstance(value, Watched):
            self.read.update(vars(value))
            self._watch_whole(self._add_object(holders.ATTRIBUTES, value, label))
        if package == "tapewire" or package in effects.QUIET or isinstance(value, WRAPPERS):
            return
        if isinstance(value, BuiltinFunctionType):
            # If no name leads to it, as inside a partial, the observer may not see its call.
            if not isinstance(route, str) and (effect := effects.of_builtin(value, True)):
                self._note(effect, value.__qualname__, route)
            return
        if hasattr(kind, "__next__") and not isinstance(kind.__next__, FunctionType):
            self._note(Kind.OUTSIDE if hasattr(kind, "readable") else Kind.ITERATOR, label, route)
            return
        self._visit_class(kind)
        accesses = holders.object_accesses(value)
        for access in accesses:
            holder = self._add_object(access, value, label)
            if hasattr(kind, "__dataclass_fields__") or tree.is_registered(kind):
                self._watch_whole(holder)  # as a tree, it is read without any names
        compiled = [x for x in kind.__mro__ if x.__flags__ & _IMMUTABLE or not accesses]
        for base in compiled:  # these may have state and effects that Python cannot see
            if not is_users(base.__module__, self.home) or base.__flags__ & _IMMUTABLE:
                self._visit_compiled(value, base, label, route)

    def _visit_compiled(self, value: Any, base: type, label: str, route: Route) -> None:
        package = package_of(base.__module__)
        if package.startswith("_cython"):  # a function, which is judged by its own module
            package = package_of(getattr(value, "__module__", None))
        is_f2py = base.__name__ == "fortran"
        if (effect := effects.of_package(package)) and not is_f2py:
            self._note(effect, label, route)
