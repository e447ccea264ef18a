"""Ops that read shapes, make arrays of a shape, or rearrange elements."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapewire.errors import InvalidValue
from tapewire.interop.ops.table import Array, ElementType, Known, Like, Setting, op
from tapewire.interop.values import arange, cast, from_dims, full, is_traced, scalar
from tapewire.ir.dtypes import FLOAT32
from tapewire.tracer.numpy_registry import TABLE
from tapewire.tracer.primitives import as_shape, broadcast_shapes
from tapewire.tracer.sizes import dim_of, size_of


def cut(x: Array, axis: int, piece: slice) -> Array:
    """Slice one axis."""
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), piece)]


def is_fixed(size: Any, value: int) -> bool:
    """Whether a size has this value whatever the named dims stand for."""
    return isinstance(size, int) and size == value


@op("Shape")
def _shape(x: Like, *, start: int = 0, end: int | None = None) -> Array:
    return from_dims(as_shape(x.shape[start:end]))


@op("Size")
def _size(x: Like) -> Array:
    return from_dims(dim_of(math.prod(x.shape)))


@op("ConstantOfShape")
def _constant_of_shape(shape: Known, *, value: Any = None) -> Array:
    value = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return full(shape, value, value.dtype)


@op("Range")
def _range(start: Known, limit: Known, delta: Known, *, stash_type: Literal[1, 11] = 1) -> Array:
    """Floats are computed in float64, which serves for either `stash_type`."""
    start, limit, delta = map(scalar, (start, limit, delta))
    if is_traced([start, limit, delta]):
        return TABLE[np.arange](start, limit, delta)
    if isinstance(delta, int):
        return np.arange(start, limit, delta)
    return start + delta * np.arange(max(math.ceil((limit - start) / delta), 0))


@op("EyeLike")
def _eye_like(x: Like, *, dtype: ElementType = None, k: int = 0) -> Array:
    rows, columns = map(arange, x.shape)
    return cast(columns - rows[:, None] == k, x.dtype if dtype is None else dtype)


@op("Reshape", since=5, keeps_sizes=True)
def _reshape(x: Array, shape: Known, *, allowzero: int = 0) -> Array:
    if not allowzero:
        shape = [x.shape[i] if is_fixed(size, 0) else size for i, size in enumerate(shape)]
    return x.reshape(shape)


@op("Flatten", keeps_sizes=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = x.ndim if axis == x.ndim else normalize_axis_index(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", keeps_sizes=True)
def _squeeze(x: Array, axes: Known = None) -> Array:
    if axes is not None and not np.size(axes) and any(is_fixed(size, 1) for size in x.shape):
        raise InvalidValue(
            "an empty list of axes removes none by ONNX's rules, but all of size 1 in onnxruntime; "
            "name the axes, or leave the list out"
        )
    return np.squeeze(x, None if axes is None else tuple(np.ravel(axes).tolist()))


@op("Unsqueeze", keeps_sizes=True)
def _unsqueeze(x: Array, axes: Known) -> Array:
    return np.expand_dims(x, tuple(np.ravel(axes).tolist()))


@op("Transpose", keeps_sizes=True)
def _transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return np.transpose(x, perm)


@op("Expand", keeps_sizes=True)
def _expand(x: Array, shape: Known) -> Array:
    """Either shape may have a 1 where the other has not."""
    return np.broadcast_to(
        x, [*map(size_of, broadcast_shapes([as_shape(x.shape), as_shape(shape)]))]
    )


@op("Tile", since=6, keeps_sizes=True)
def _tile(x: Array, repeats: Known) -> Array:
    return np.tile(x, repeats)


@op("Concat", since=4, keeps_sizes=True)
def _concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def pieces(x: Array, axis: int, sizes: list[Any]) -> list[Array]:
    """Split an axis into consecutive pieces of these sizes."""
    total = x.shape[axis]
    if not is_traced([total, sizes]) and (sum(sizes) != total or min(sizes, default=0) < 0):
        raise InvalidValue(f"an axis of size {total} cannot be split into {sizes}")
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [cut(x, axis, slice(a, a + n)) for a, n in zip(starts, sizes, strict=True)]


@op("Split", since=2, keeps_sizes=True)
def _split(
    x: Array, split: Known = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Array, ...]:
    if not split:
        count, total = num_outputs or outputs, x.shape[axis]
        size = (total + count - 1) // count
        split = [*[size] * (count - 1), total - size * (count - 1)]
    return tuple(pieces(x, axis, split))


@op("Pad", since=2)
def _pad(
    x: Array,
    pads: Known,
    value: Setting = None,
    axes: Known = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """A negative pad crops. The modes that copy elements see only those that it leaves."""
    axes = range(x.ndim) if axes is None else axes
    widths, crops = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        start, stop = (-n if isinstance(n, int) and n < 0 else 0 for n in (before, after))
        widths[axis] = before + start, after + stop
        crops[axis] = slice(start or None, -stop or None)
    if mode != "constant":
        return np.pad(x[(*crops,)], widths, mode)
    fill = 0 if value is None else value if isinstance(value, float) else value.reshape(())
    return np.pad(x, widths, constant_values=fill)[(*crops,)]


@op("Trilu")
def _triangle(x: Array, k: Setting = None, *, upper: int = 1) -> Array:
    rows, columns = map(arange, x.shape[-2:])
    offset = columns - rows[:, None] - (0 if k is None else k.reshape(()))
    return np.where(offset >= 0 if upper else offset <= 0, x, np.zeros((), x.dtype))


@op("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return x.reshape(n, c * b * b, h // b, w // b)
