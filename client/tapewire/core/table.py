"""The dispatch table, from NumPy's functions to their lowerings. `tapewire.ops` fills it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.errors import Unsupported
from tapewire.tree import STAND_INS

TABLE: dict[object, Callable[..., Any]] = {}
"""Keys are NumPy's functions, (ufunc, method) pairs, and names for what NumPy has no function."""


def _refuse(name: str) -> Unsupported:
    return Unsupported(
        f"{name} is not supported on Tapewire tensors; write it with functions that are, "
        "or call it outside a trace on `.numpy()`"
    )


def array_ufunc(self: object, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if not STAND_INS.isdisjoint(map(type, (*args, *kwargs.get("out", ())))):
        return NotImplemented  # it must see a write to itself
    found = TABLE.get(ufunc if method == "__call__" else (ufunc, method))
    if found is None and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        found = TABLE.get(f"scipy.special.{ufunc.__name__}") if method == "__call__" else None
    if found is None:
        module = "numpy." if getattr(np, ufunc.__name__, None) is ufunc else "the ufunc "
        raise _refuse(module + ufunc.__name__ + ("" if method == "__call__" else f".{method}"))
    return found(*args, **kwargs)


def array_function(
    self: object, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
) -> Any:
    if not STAND_INS.isdisjoint(types):
        return NotImplemented
    found = TABLE.get(function)
    if found is None:
        raise _refuse(f"{function.__module__}.{function.__name__}")
    return found(*args, **kwargs)
