"""Rearranging one array."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapewire.core.dispatch import lowers
from tapewire.core.sizes import dim_of, size_of
from tapewire.core.table import TABLE
from tapewire.core.tensor import Tensor
from tapewire.errors import InvalidValue, Unsupported
from tapewire.ir import dims
from tapewire.ops import basics
from tapewire.ops.basics import (
    along,
    as_ints,
    as_shape,
    axes_of,
    axis_of,
    reshape,
    tensor,
    transpose,
)


def _row_major(order: Any) -> None:
    if order not in ("C", None):
        raise Unsupported(f"order={order!r} is not supported; transpose, and use the default order")


@lowers(np.reshape, view=True)
def _reshape(a: Any, shape: Any, order: Any = "C") -> Tensor:
    _row_major(order)
    x, new = tensor(a), list(as_shape(shape))
    unknown = [axis for axis, dim in enumerate(new) if isinstance(dim, int) and dim < 0]
    if unknown:
        known = dims.product(dim for axis, dim in enumerate(new) if axis not in unknown)
        total = dims.product(x._type.shape)
        if len(unknown) > 1:
            raise InvalidValue("can only specify one unknown dimension")
        if known == 0 or (isinstance(total, int) and isinstance(known, int) and total % known):
            raise InvalidValue(
                f"cannot reshape an array of shape {x.shape} into shape {tuple(new)}"
            )
        new[unknown[0]] = dims.floordiv(total, known)
    return reshape(x, new)


@lowers(np.ravel, view=True)
@lowers("flatten")
def _ravel(a: Any, order: Any = "C") -> Tensor:
    _row_major(order)
    x = tensor(a)
    return reshape(x, [dims.product(x._type.shape)])


@lowers(np.copy)
@lowers("copy", dense=True)
def _copy(a: Any, order: Any = None) -> Tensor:
    return tensor(a)


@lowers(np.transpose, view=True)
def _transpose(a: Any, axes: Any = None) -> Tensor:
    x = tensor(a)
    order = range(x.ndim)[::-1] if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidValue(f"the axes {axes} do not match an array of dimension {x.ndim}")
    return transpose(x, order)


@lowers(np.swapaxes, view=True)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    x = tensor(a)
    order, i, j = list(range(x.ndim)), axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    order[i], order[j] = j, i
    return transpose(x, order)


@lowers(np.matrix_transpose, np.linalg.matrix_transpose, view=True)
def _matrix_transpose(x: Any) -> Tensor:
    return swapaxes(x, -1, -2)


@lowers(np.moveaxis, view=True)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    x = tensor(a)
    sources, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(places):
        raise InvalidValue("source and destination must name as many axes")
    moved = dict(zip(places, sources, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[i] if i in moved else next(rest) for i in range(x.ndim)])


@lowers(np.expand_dims, view=True)
def expand_dims(a: Any, axis: Any) -> Tensor:
    x = tensor(a)
    rank = x.ndim + len(as_ints(axis))
    new, old = axes_of(axis, rank), iter(x._type.shape)
    return reshape(x, [1 if i in new else next(old) for i in range(rank)])


@lowers(np.squeeze, view=True)
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    old = x._type.shape
    if axis is None and dims.names(old):
        raise InvalidValue(f"a named dim of {x._type} may be 1; tell squeeze which axis to drop")
    dropped = (
        [i for i, dim in enumerate(old) if dim == 1] if axis is None else axes_of(axis, x.ndim)
    )
    for i in dropped:
        if basics.agree(1, old[i]) is None:
            raise InvalidValue(f"cannot squeeze axis {i} of {x._type}, whose size is not 1")
    return reshape(x, [dim for i, dim in enumerate(old) if i not in dropped])


@lowers(np.broadcast_to, view=True)
def _broadcast_to(array: Any, shape: Any) -> Tensor:
    return basics.broadcast(tensor(array), as_shape(shape))


@lowers(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    return tuple(basics.broadcast_all([*map(tensor, args)]))


@lowers(np.flip, view=True)
def _flip(m: Any, axis: Any = None) -> Tensor:
    x = tensor(m)
    for i in axes_of(axis, x.ndim):
        x = along(x, i, x._type.shape[i] - 1, x._type.shape[i], -1)
    return x


def at_least(rank: int, a: Any) -> Tensor:
    x = tensor(a)
    return reshape(x, (1,) * (rank - x.ndim) + x._type.shape)


def _each(rank: int) -> Callable[..., Any]:
    lowers(f"atleast_{rank}d", view=True)(partial(at_least, rank))

    def function(*arrays: Any) -> Any:
        results = tuple(map(TABLE[f"atleast_{rank}d"], arrays))
        return results[0] if len(results) == 1 else results

    return function


def _size(a: Any, axis: Any = None) -> Any:
    x = a if isinstance(a, Tensor) else np.zeros(())  # else it is a number
    return size_of(dims.product(dim_of(x.shape[i]) for i in axes_of(axis, x.ndim)))


TABLE[np.atleast_1d], TABLE[np.atleast_2d] = _each(1), _each(2)
TABLE[np.shape] = lambda a: a.shape if isinstance(a, Tensor) else ()
TABLE[np.ndim] = lambda a: len(np.shape(a))
TABLE[np.size] = _size
