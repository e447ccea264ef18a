"""Sending calls of SciPy's functions, and of `as_strided`, to their lowerings.

These are Python functions that do not dispatch, and the user may hold one anywhere: in a global, a
closure, a `partial` or a bound method. So while any trace or tape is open, the function itself is
given other code, a *trampoline*, and every reference to it leads there. In effect:

    def logsumexp(*args, **kwargs):
        return (lowering if this thread records and an argument is a tensor else own)(...)

The last one to close gives each function its own code back. SciPy is never imported here: a package
that is first imported meanwhile is redirected as soon as it has loaded.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided

from tapewire import forks, tree
from tapewire.numpy_api.scipy.registry import ENTRIES
from tapewire.pystate.local_arrays import call_numpy
from tapewire.tracer.context import context
from tapewire.tracer.numpy_registry import SCIPY_UFUNCS
from tapewire.tracer.scipy_calls import holds_traced

_PACKAGES = {".".join(path.split(".")[:2]) for path in ENTRIES}
_TRAMPOLINE = """
def enclosing({cells}):
    def trampoline(*args, **kwargs):
        if False:
            [{cells}]
        dispatch = "dispatch"
        return dispatch(args, kwargs)
"""


class _Redirect(NamedTuple):
    """A function, with its own code and the code that it has while it is redirected."""

    function: FunctionType
    own: CodeType
    trampoline: CodeType


def _trampoline(own: CodeType, dispatch: Callable[..., Any]) -> CodeType:
    """Make code that calls `dispatch(args, kwargs)`, and can replace `own` in its function.

    For that it must have the same free variables. It runs with that function's globals, so it
    holds `dispatch` as a constant.
    """
    code = compile(_TRAMPOLINE.format(cells=", ".join(own.co_freevars)), __file__, "exec")
    for _ in range(2):
        (code,) = [x for x in code.co_consts if isinstance(x, CodeType)]
    constants = tuple(dispatch if x == "dispatch" else x for x in code.co_consts)
    return code.replace(co_consts=constants, co_name=own.co_name, co_qualname=own.co_qualname)


def _redirect(
    function: FunctionType,
    lowering: Callable[..., Any],
    applies: Callable[[Any], bool] = holds_traced,
) -> _Redirect:
    """Prepare to send a function's calls to `lowering`, if `applies((args, kwargs))`."""
    code = function.__code__
    own = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    own.__kwdefaults__ = function.__kwdefaults__

    def dispatch(args: Any, kwargs: Any) -> Any:
        is_lowered = (context.trace is not None or context.tapes) and applies((args, kwargs))
        result = lowering(*args, **kwargs) if is_lowered else NotImplemented
        return own(*args, **kwargs) if result is NotImplemented else result

    # Pin the signature, or it would read as the trampoline's.
    vars(function).setdefault("__signature__", inspect.signature(function))
    return _Redirect(function, code, _trampoline(code, dispatch))


def _in_package(package: str, module: ModuleType) -> Iterator[_Redirect]:
    """Prepare a package of SciPy's. What another version lacks, or has compiled, is left out."""
    for path, lowering in ENTRIES.items():
        if path.startswith(f"{package}."):
            found: Any = module
            for name in path.split(".")[2:]:
                found = getattr(found, name, None)
            if isinstance(found := getattr(found, "__func__", found), FunctionType):
                yield _redirect(found, lowering)
    if package == "scipy.special":  # under SCIPY_ARRAY_API, Python functions wrap its ufuncs
        for found in {getattr(module, name, None) for name in SCIPY_UFUNCS}:
            if isinstance(found, FunctionType) and "__wrapped__" in vars(found):
                yield _redirect(found, vars(found)["__wrapped__"])


def _for_as_strided() -> _Redirect:
    """Prepare `as_strided`. A view of a `TraceLocalArray` must see the traced writes to come."""

    def applies(call: Any) -> bool:
        args, kwargs = call
        return holds_traced(call) or type(args[0] if args else kwargs.get("x")) in tree.STAND_INS

    function: Any = as_strided
    return _redirect(function, functools.partial(call_numpy, function), applies)


class _ImportHook:
    """A finder that has SciPy's packages redirected once they load. It finds nothing else."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _users or name not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            loader = spec.loader

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                with _lock:
                    if _users:
                        _install(just_loaded=name)

            vars(loader)["exec_module"] = exec_module
        return spec


_lock = forks.lock()
_hook = _ImportHook()
_users: set[object] = set()  # the open traces and tapes, on any thread
_prepared: dict[str, list[_Redirect]] = {}  # by package


def _install(just_loaded: str | None = None) -> None:
    """Give its trampoline to each function whose package has finished loading."""
    if not _prepared:
        _prepared["numpy"] = [_for_as_strided()]
    if _hook not in sys.meta_path:  # it stays, as a removal could disturb another thread's import
        sys.meta_path.insert(0, _hook)
    for package in _PACKAGES - _prepared.keys():
        if (module := sys.modules.get(package)) is None:
            continue
        if package == just_loaded or not getattr(module.__spec__, "_initializing", False):
            _prepared[package] = [*_in_package(package, module)]
    for redirects in _prepared.values():
        for function, own, trampoline in redirects:
            if function.__code__ is own:
                function.__code__ = trampoline


def start(user: object) -> None:
    """Redirect the functions until `stop(user)`."""
    with _lock:
        _users.add(user)
        _install()


def stop(user: object) -> None:
    """Undo `start(user)`, if it has not been undone. The last user restores the functions."""
    with _lock:
        _users.discard(user)
        if not _users:
            for redirects in _prepared.values():
                for function, own, trampoline in redirects:
                    if function.__code__ is trampoline:
                        function.__code__ = own


@contextmanager
def redirecting() -> Iterator[None]:
    """Redirect the functions for the block."""
    start(user := object())
    try:
        yield
    finally:
        stop(user)
