"""Watching which code runs while a function is traced, through Python's profiling hook."""

from __future__ import annotations

import enum
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tapewire.errors import TraceError
from tapewire.pystate import effects
from tapewire.pystate.effects import Effect, Kind
from tapewire.pystate.interception import intercepting
from tapewire.pystate.reach import ReachableState
from tapewire.pystate.redirection import redirecting
from tapewire.remote.sites import Site
from tapewire.tracer.context import context
from tapewire.tracer.packages import is_users, package_of
from tapewire.tracer.rolling import Abandon

_OWN_QUIET = ("tapewire.remote", "tapewire.pystate.", "tapewire.forks")
_WRAPPERS = [f"tapewire.pystate.{x}" for x in ("interception", "local_arrays", "redirection")]
"""The modules that call NumPy and SciPy for the user, so that what runs under them counts."""


class _Role(enum.Enum):
    """Whose code a frame runs: Tapewire's own, the user's, or a library's.

    `QUIET` is for code such as logging, under which nothing that runs is observed.
    """

    OWN = enum.auto()
    USER = enum.auto()
    LIBRARY = enum.auto()
    QUIET = enum.auto()


class _Observer:
    """The profiling hook's state, which reports code and effects to each `ReachableState`.

    A thread has one. `reaches` has the state of the traced function, and then of each open body.
    """

    def __init__(self, home: str, base: FrameType) -> None:
        self.reaches: list[ReachableState] = []
        self._home = home
        self._base = base  # the frame at which a walk up the stack stops
        self._is_collecting = False
        self._roles: dict[int, _Role] = {}  # by the id of a frame's globals
        self._held: list[object] = []  # those globals, kept alive so that no id is reused
        self._ignored: set[int] = set()  # the ids of the globals of own and quiet modules
        streams = {type(x).__module__ for x in (sys.stdout, sys.stderr)}
        self._streams = {x for x in streams if not is_users(x, home)}

    def _role(self, frame: FrameType) -> _Role:
        if (role := self._roles.get(id(frame.f_globals))) is None:
            module = str(frame.f_globals.get("__name__"))
            is_wrapper = module in _WRAPPERS
            if package_of(module) in effects.QUIET or module in self._streams:
                role = _Role.QUIET
            elif package_of(module) == "tapewire":
                role = (
                    _Role.QUIET if module.startswith(_OWN_QUIET) and not is_wrapper else _Role.OWN
                )
            else:
                role = _Role.USER if is_users(module, self._home) else _Role.LIBRARY
            self._roles[id(frame.f_globals)] = role
            self._held.append(frame.f_globals)
            if role in (_Role.OWN, _Role.QUIET):
                self._ignored.add(id(frame.f_globals))
        return role

    def _is_quiet(self, frame: FrameType | None) -> bool:
        """Whether a frame runs on behalf of a log, a warning, an import or a collection."""
        # The collector's other callbacks, such as JAX's, may run before `on_collection` does.
        callbacks = {id(getattr(x, "__code__", None)) for x in gc.callbacks}
        while frame is not None and frame is not self._base:
            code = frame.f_code
            if code.co_name == "__del__" or id(code) in callbacks or self._is_collecting:
                return True
            is_entry = frame.f_globals.get("__name__") == "tapewire.pystate.bodies"
            if self._role(frame) is _Role.QUIET and not is_entry:
                return True
            frame = frame.f_back
        return False

    def _note(self, kind: Kind, what: str, frame: FrameType) -> None:
        """Record the first effect of each kind, at the user's innermost line."""
        if all(kind in x.effects for x in self.reaches) or self._is_quiet(frame):
            return
        caller: FrameType | None = frame
        while caller is not None and self._role(caller) is not _Role.USER:
            caller = caller.f_back
        site = caller and Site(caller.f_code.co_filename, caller.f_lineno)
        for reach in self.reaches:
            reach.effects.setdefault(kind, Effect(kind, what, site))

    def on_collection(self, phase: str, details: object) -> None:
        """Note when the garbage collector runs, as it may finalize objects of unrelated code."""
        if _active.observer is self:
            self._is_collecting = phase == "start"

    def hook(self) -> Any:
        """Make the function to give to `sys.setprofile`."""
        ignored = self._ignored
        # The body of a module that is being imported. All under it is quiet, and to ask that of
        # each call would make the import of a large library take twenty times as long.
        importing: FrameType | None = None

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal importing
            if importing is not None:
                if frame is importing and event == "return":
                    importing = None
            elif id(frame.f_globals) not in ignored:
                if event == "c_call":
                    self._on_builtin(frame, argument)
                elif event != "call":
                    return
                elif frame.f_code.co_name == "<module>" and self._is_quiet(frame):
                    importing = frame
                else:
                    self._on_call(frame)

        return on_event

    def _on_call(self, frame: FrameType) -> None:
        role, code = self._role(frame), frame.f_code
        if role is _Role.USER:
            if id(code) not in self.reaches[-1].ran and not self._is_quiet(frame):
                for reach in self.reaches:
                    reach.run_users(code, frame.f_globals)
        elif role is _Role.LIBRARY:
            self._on_library(frame)
        self._stop_before_effects(frame)

    def _stop_before_effects(self, frame: FrameType, does: str | None = None) -> None:
        """Abandon the rolling of a loop, if its body is about to have an effect."""
        for reach in self.reaches:
            if reach.forbids_effects and (does or reach.effects) and not self._is_quiet(frame):
                raise Abandon(f"it {does or next(iter(reach.effects.values()))}")

    def _on_library(self, frame: FrameType) -> None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package, variables = package_of(module), frame.f_locals
        if kind := effects.of_function(module, code.co_name, variables):
            self._note(kind, f"{module}.{code.co_qualname}", frame)
        shown = [] if package in effects.PLUMBING else [*variables.values()]
        if any(x.is_news(code, shown) for x in self.reaches) and not self._is_quiet(frame):
            for reach in self.reaches:
                reach.run_library(code, package, shown)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        role = self._role(frame)
        if function is id and role is _Role.USER:
            self.reaches[0].asks_identity = True
        if role in (_Role.USER, _Role.LIBRARY) and (
            kind := effects.of_builtin(function, role is _Role.USER)
        ):
            self._note(kind, function.__qualname__, frame)
        if len(self.reaches) > 1 and role in (_Role.USER, _Role.LIBRARY):
            self._stop_before_effects(
                frame, "writes text" if effects.writes_text(function) else None
            )


class _Active(threading.local):
    """The thread's observer, while it has one."""

    observer: _Observer | None = None


_active = _Active()


@contextmanager
def observing(reach: ReachableState) -> Iterator[None]:
    """Feed `reach` with what runs on this thread, and let NumPy's constructors join the trace."""
    outer, previous = _active.observer, sys.getprofile()
    observer = _active.observer = outer or _Observer(reach.home, sys._getframe(2))
    depth = len(observer.reaches)
    with intercepting(), redirecting():
        observer.reaches.append(reach)
        if outer is None:
            gc.callbacks.append(observer.on_collection)
            context.observer = observer.hook()
            _set_hook(previous, context.observer)
        try:
            yield
        finally:
            if outer is None:
                kept_hook = sys.getprofile() is context.observer
                context.observer = None
                _set_hook(None, previous)
                gc.callbacks.remove(observer.on_collection)
                if not kept_hook:  # the function has replaced it, perhaps to start a profiler
                    reach.effects[Kind.UNKNOWN] = Effect(Kind.UNKNOWN, "sys.setprofile", None)
            del observer.reaches[depth:]
            _active.observer = outer


def begin_part(reach: ReachableState) -> None:
    """Feed `reach` too with what runs, until `end_part`. An `observing` block must be open."""
    if _active.observer is None:
        raise TraceError("a traced condition or loop needs tw.function around it")
    _active.observer.reaches.append(reach)


def end_part() -> None:
    assert _active.observer is not None
    _active.observer.reaches.pop()


def _set_hook(old: Any, new: Any) -> None:
    """Replace the profiling hook.

    Up to Python 3.11 `cProfile` holds that hook, and is paused and resumed by its own methods.
    """
    if hasattr(old, "disable"):
        old.disable()
    sys.setprofile(new if callable(new) else None)
    if hasattr(new, "enable"):
        new.enable()
