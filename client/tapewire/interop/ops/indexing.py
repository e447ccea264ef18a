"""Slices, gathers and scatters."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapewire import nn
from tapewire.errors import InvalidValue
from tapewire.interop.ops.shapes import cut
from tapewire.interop.ops.table import Array, Known, Setting, op
from tapewire.interop.values import along, arange, cast, scalar
from tapewire.ir import dims, dtypes
from tapewire.ir.dtypes import INT64
from tapewire.tracer.sizes import dim_of, size_of

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_ENDLESS = 2**31 - 1, 2**63 - 1
"""The bounds by which exporters say that a slice goes to the end."""


@op("Slice", keeps_sizes=True)
def _slice(x: Array, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Array:
    axes = range(len(starts)) if axes is None else axes
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if step < 0 and isinstance(end, int) and end in _ENDLESS:
            raise InvalidValue(
                f"a backward slice that ends at {end} is empty by ONNX's rules, but goes to the "
                f"first element in onnxruntime; end it at {-end - 1} for that"
            )
        if step < 0 and isinstance(start, int) and start < -1:  # where Python would take nothing
            start = size_of(dims.maximum(dim_of(x.shape[axis]) + start, 0))
        if isinstance(end, int) and (end in _ENDLESS if step > 0 else end <= -_ENDLESS[1]):
            end = None
        x = cut(x, axis, slice(start, end, step))
    return x


@op("Gather", keeps_sizes=True)
def _gather(x: Array, indices: Setting, *, axis: int = 0) -> Array:
    return np.take(x, indices, axis)


def _places(indices: Array, axis: int) -> tuple[Array, ...]:
    """The full index of each element, where `indices` gives only its place along one axis."""
    axis = normalize_axis_index(axis, indices.ndim)
    return tuple(
        indices if i == axis else along(i, indices.ndim, arange(size))
        for i, size in enumerate(indices.shape)
    )


def _tuples(indices: Array) -> tuple[Array, ...]:
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


@op("GatherElements")
def _gather_elements(x: Array, indices: Setting, *, axis: int = 0) -> Array:
    return x[_places(indices, axis)]


@op("GatherND")
def _gather_nd(x: Array, indices: Setting, *, batch_dims: int = 0) -> Array:
    batch = [along(i, indices.ndim - 1, arange(indices.shape[i])) for i in range(batch_dims)]
    if not batch and not indices.shape[-1]:
        return np.broadcast_to(x, (*indices.shape[:-1], *x.shape))
    return np.broadcast_to(
        x[(*batch, *_tuples(indices))],
        (*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]),
    )


def _scattered(x: Array, index: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    if reduction == "mean":
        is_float = dtypes.is_inexact(x.dtype)
        wide = dtypes.FLOAT64 if is_float else INT64
        total = _scattered(cast(x, wide), index, cast(updates, wide), "add")
        count = _scattered(np.ones_like(total), index, np.ones_like(updates, wide), "add")
        return total / count if is_float else total // count
    x = x.copy()
    if reduction == "none":
        x[index] = updates
    else:
        _COMBINE[reduction].at(x, index, updates)
    return x


@op("ScatterElements", "Scatter")
def _scatter_elements(
    x: Array, indices: Setting, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return _scattered(x, _places(indices, axis), updates, reduction)


@op("ScatterND")
def _scatter_nd(
    x: Array, indices: Setting, updates: Array, *, reduction: Reduction = "none"
) -> Array:
    first = np.zeros_like(indices, shape=indices.shape[:-1])  # so that empty tuples index too
    return _scattered(x[None], (first, *_tuples(indices)), updates, reduction)[0]


@op("OneHot")
def _one_hot(indices: Setting, depth: Known, values: Setting, *, axis: int = -1) -> Array:
    depth, indices = scalar(depth), np.expand_dims(cast(indices, INT64), axis)
    depth = int(depth) if isinstance(depth, float) else depth
    places = np.where(indices < 0, indices + depth, indices)
    return np.where(places == along(axis, indices.ndim, arange(depth)), values[1], values[0])


@op("TopK")
def _top_k(
    x: Array, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Any, Any]:
    """The result is always sorted, which ONNX allows."""
    found: tuple[Any, Any] = nn.top_k(x, scalar(k), axis, bool(largest))
    return found


@op("ReverseSequence")
def _reverse_sequence(
    x: Array, lengths: Setting, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    times = along(time_axis, x.ndim, arange(x.shape[time_axis]))
    ends = along(batch_axis, x.ndim, lengths)
    return np.take_along_axis(x, np.where(times < ends, ends - 1 - times, times), time_axis)
