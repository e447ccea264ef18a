"""Reductions, statistics and running sums."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tapewire.core.dispatch import bind, lowers
from tapewire.core.sizes import size_of
from tapewire.core.tensor import Tensor
from tapewire.errors import InvalidValue, Unsupported, quote
from tapewire.ir import dims, dtypes
from tapewire.ir.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from tapewire.ops.basics import axes_of, axis_of, cast, reshape, shape, tensor


def _kept(result: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: Any) -> Tensor:
    return (
        reshape(result, [1 if i in axes else d for i, d in enumerate(shape(x))])
        if keepdims
        else result
    )


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    if not x.ndim and type(axis) is int and axis in (0, -1):  # NumPy allows this much
        return ()
    return tuple(sorted(axes_of(axis, x.ndim)))


def _total_dtype(x: Tensor, dtype: Any) -> DType:
    return (
        {"b": INT64, "i": INT64, "u": UINT64}.get(x.dtype.kind, x.dtype)
        if dtype is None
        else dtypes.of(dtype)
    )


def _total(
    op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Tensor:
    x = tensor(a)
    axes, x = _axes(x, axis), cast(x, _total_dtype(x, dtype))
    if x.dtype == BOOL:
        return _truth(op == "prod", x, axes, keepdims=keepdims)
    return _kept(bind(op, x, axes=axes), x, axes, keepdims)


def _truth(every: bool, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x = cast(tensor(a), BOOL)
    count = _total("sum", ~x if every else x, axis, keepdims=keepdims)
    result: Tensor = count == 0 if every else count != 0
    return result


def _extreme(op: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x = tensor(a)
    axes = _axes(x, axis)
    return _kept(bind(op, x, axes=axes), x, axes, keepdims)


def _position(op: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x = tensor(a)
    if axis is None or not x.ndim:
        found = bind(op, reshape(x, [dims.product(shape(x))]), axis=0)
        return _kept(found, x, _axes(x, axis), keepdims)
    axis = axis_of(axis, x.ndim)
    return _kept(bind(op, x, axis=axis), x, (axis,), keepdims)


lowers(np.sum)(partial(_total, "sum"))
lowers(np.prod)(partial(_total, "prod"))
lowers(np.all)(partial(_truth, True))
lowers(np.any)(partial(_truth, False))
lowers(np.max, np.amax)(partial(_extreme, "max"))
lowers(np.min, np.amin)(partial(_extreme, "min"))
lowers(np.argmax)(partial(_position, "argmax"))
lowers(np.argmin)(partial(_position, "argmin"))


@lowers(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return _total("sum", cast(tensor(a), BOOL), axis, keepdims=keepdims)


@lowers(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme("max", a, axis, keepdims=keepdims) - _extreme("min", a, axis, keepdims=keepdims)


def _count(x: Tensor, axis: Any) -> Any:
    return size_of(dims.product(shape(x)[i] for i in _axes(x, axis)))


def _float_dtype(x: Tensor, dtype: Any = None) -> DType:
    return (
        dtypes.of(dtype)
        if dtype is not None
        else x.dtype
        if dtypes.is_inexact(x.dtype)
        else FLOAT64
    )


@lowers(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Tensor:
    x = tensor(a)
    result = _float_dtype(x, dtype)
    total = _total("sum", x, axis, dtypes.accumulator(result), keepdims=keepdims)
    return cast(total / _count(x, axis), result)


@lowers(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    correction: Any = None,
) -> Tensor:
    x = tensor(a)
    result = _float_dtype(x, dtype)
    x = cast(x, dtypes.accumulator(result))
    deviation = x - _mean(x, axis, keepdims=True)
    freedom = _count(x, axis) - (ddof if correction is None else correction)
    total = _total("sum", deviation * deviation, axis, keepdims=keepdims)
    return cast(total / np.maximum(tensor(freedom, total.dtype), 0), result)


def _root(x: Tensor, degree: float = 2) -> Any:
    """A root whose gradient at 0 is 0, so that a norm or a deviation of 0 does not give NaN."""
    return np.where(x == 0, 0, x ** (1 / degree))


@lowers(np.std)
def _std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    correction: Any = None,
) -> Any:
    return _root(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims, correction=correction))


@lowers(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = tensor(x)
    x, axes = cast(x, _float_dtype(x)), _axes(x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise InvalidValue("improper number of dimensions to norm")
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return _root(_total("sum", x * x, axes, keepdims=keepdims))
    if len(axes) == 2 or isinstance(ord, str):
        raise Unsupported(
            f"numpy.linalg.norm of order {quote(ord)} over {len(axes)} axes is not supported"
        )
    if abs(ord) == math.inf:
        return _extreme("max" if ord > 0 else "min", abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return _total("sum", abs(x) if ord else x != 0, axes, x.dtype, keepdims=keepdims)
    return _root(_total("sum", abs(x) ** ord, axes, keepdims=keepdims), ord)


@lowers(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    x = tensor(a)
    if axis is None or not x.ndim:
        x, axis = reshape(x, [dims.product(shape(x))]), axis or 0
    result = _total_dtype(x, dtype)
    x = cast(cast(x, result), INT64 if result == BOOL else result)
    return cast(bind("cumsum", x, axis=axis_of(axis, x.ndim)), result)
