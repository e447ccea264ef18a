"""Kernels that index with data. Each checks its indices, since CuPy would wrap them silently."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tapewire.errors import InvalidIndex
from tapewire.ir.dtypes import INT64, accumulator


def _rows(xp: Any, x: Any, indices: Sequence[Any]) -> Any:
    """The indices as one flat array of row numbers, with the indexed axes seen as one."""
    rows = None
    for index, size in zip(indices, x.shape, strict=False):
        index = index.reshape(-1)
        if index.size:
            low, high = int(index.min()), int(index.max())
            if low < -size or high >= size:
                wrong = high if high >= size else low
                raise InvalidIndex(f"index {wrong} is out of bounds for an axis with size {size}")
            if low < 0:
                index = xp.where(index < 0, index + size, index)
        rows = index if rows is None else rows * size + index
    return rows


def _as_rows(x: Any, axes: int) -> Any:
    return x.reshape((math.prod(x.shape[:axes]), math.prod(x.shape[axes:])))


def gather(xp: Any, x: Any, *indices: Any) -> Any:
    rows = _rows(xp, x, indices)
    shape = indices[0].shape + x.shape[len(indices) :]
    if 0 in shape:
        return xp.empty(shape, x.dtype)
    if not x.flags.c_contiguous:  # seeing it as rows would copy all of it
        return x[tuple(index.reshape(-1) for index in indices)].reshape(shape)
    return _as_rows(x, len(indices)).take(rows, axis=0).reshape(shape)


def scatter(xp: Any, x: Any, new: Any, *indices: Any) -> Any:
    """Of repeated indices the last wins. CuPy leaves that open, so only winners are written."""
    rows = _rows(xp, x, indices)
    result = x.copy()
    if new.size:
        order = rows.argsort(kind="stable")
        ordered = rows[order]
        last = xp.concatenate([ordered[1:] != ordered[:-1], xp.full((1,), True)])
        winners = order[last]
        _as_rows(result, len(indices))[rows[winners]] = _as_rows(new, indices[0].ndim)[winners]
    return result


def scatter_add(xp: Any, x: Any, new: Any, *indices: Any) -> Any:
    rows = _rows(xp, x, indices)
    wide = accumulator(x.dtype) if x.dtype.kind == "f" else INT64  # CuPy has no narrow atomics
    result = x.astype(wide, order="C")
    if new.size:
        # NumPy's `at` is fast only for one flat index array.
        width = math.prod(x.shape[len(indices) :])
        places = (rows[:, None] * width + xp.arange(width, dtype=INT64)).reshape(-1)
        xp.add.at(result.reshape(-1), places, new.astype(wide, copy=False).reshape(-1))
    return result.astype(x.dtype, copy=False)
