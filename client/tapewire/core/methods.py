"""ndarray's operators and methods, each as a call of the NumPy function that does the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapewire.core import table
from tapewire.core.context import context
from tapewire.core.table import TABLE
from tapewire.errors import UnsupportedAttribute


def _method(key: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return TABLE[key](self, *args, **kwargs)

    method.__doc__ = f"As `ndarray.{getattr(key, '__name__', key)}`."
    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        # A 0-d tensor stands for a NumPy scalar, which `+=` replaces and does not change.
        return ufunc(self, other) if self._is_scalar() else ufunc(self, other, out=(self,))

    return method


def _one_or_many(args: tuple[Any, ...]) -> Any:
    return args[0] if len(args) == 1 else args


class ArrayMethods(NDArrayOperatorsMixin):
    __slots__ = ()
    __array_ufunc__ = table.array_ufunc
    __array_function__ = table.array_function

    __getitem__, __setitem__ = _method("getitem"), _method("setitem")
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (np.divide, np.floor_divide, np.mod))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ipow__, __ilshift__, __irshift__ = map(_in_place, (np.power, np.left_shift, np.right_shift))

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    all, any, cumsum, clip, round = map(_method, (np.all, np.any, np.cumsum, np.clip, np.round))
    squeeze, swapaxes, ravel, take = map(_method, (np.squeeze, np.swapaxes, np.ravel, np.take))
    dot, copy, flatten, fill = map(_method, (np.dot, "copy", "flatten", "fill"))
    real, imag = property(_method(np.real)), property(_method(np.imag))
    conj = conjugate = _method(np.conjugate)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))

    def _is_scalar(self: Any) -> bool:
        if (trace := context.trace) is not None and not self._type.shape:
            trace.shared.scalars_matter = True
        return not self._type.shape and (trace is None or id(self) not in trace.zero_dim)

    def __pow__(self: Any, other: Any) -> Any:
        # NumPy's operator squares where it can, which for bools gives another dtype.
        squares = self.dtype.kind == "b" and isinstance(other, int) and other == 2
        return np.square(self) if squares else np.power(self, other)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """As `ndarray.astype`."""
        return TABLE[np.astype](self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """As `ndarray.reshape`."""
        return TABLE[np.reshape](self, _one_or_many(shape), order)

    def transpose(self, *axes: Any) -> Any:
        """As `ndarray.transpose`."""
        return TABLE[np.transpose](self, _one_or_many(axes) if axes else None)

    def __contains__(self, item: object) -> bool:
        return bool((self == item).any())

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedAttribute(f"ndarray.{name} is not supported on Tapewire tensors")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
