"""Joining arrays, and splitting them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.core.dispatch import bind, lowers
from tapewire.core.tensor import Tensor
from tapewire.errors import InvalidValue, quote
from tapewire.ir import dims, dtypes
from tapewire.ops.basics import (
    agree,
    along,
    as_int,
    as_ints,
    axis_of,
    cast,
    check_cast,
    conform,
    reshape,
    shape,
    tensor,
)
from tapewire.ops.indexing import getitem
from tapewire.ops.shapes import at_least, expand_dims


@lowers(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    parts = [tensor(x) for x in arrays]
    if axis is None:
        parts, axis = [reshape(x, [dims.product(shape(x))]) for x in parts], 0
    if not parts or not parts[0].ndim:
        raise InvalidValue("concatenate needs at least one array, and none of dimension zero")
    axis, first = axis_of(axis, parts[0].ndim), shape(parts[0])
    common = dtypes.of(np.result_type(*{x.dtype for x in parts}) if dtype is None else dtype)
    ready = []
    for x in parts:
        check_cast(x.dtype, common, casting)
        for i, (wanted, dim) in enumerate(zip(first, shape(x), strict=False)):
            if i != axis and agree(wanted, dim) is not None:
                x = conform(x, i, wanted)
        ready.append(cast(x, common))
    return bind("concatenate", *ready, axis=axis)


@lowers(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    parts = [tensor(x) for x in arrays]
    for x in parts:
        if x.ndim != parts[0].ndim or None in map(agree, shape(x), shape(parts[0])):
            raise InvalidValue(f"cannot stack arrays of shapes {quote([*map(shape, parts)])}")
    return concatenate([expand_dims(x, axis) for x in parts], axis, dtype=dtype, casting=casting)


@lowers(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Tensor:
    return concatenate([at_least(2, x) for x in tup], dtype=dtype)


@lowers(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Tensor:
    parts = [at_least(1, x) for x in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype)


@lowers(np.column_stack)
def _column_stack(tup: Any) -> Tensor:
    parts = [at_least(1, x) for x in tup]
    return concatenate([expand_dims(x, 1) if x.ndim == 1 else x for x in parts], 1)


@lowers(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([arr, values], axis)


def _cut(x: Tensor, axis: int, edges: Sequence[Any]) -> list[Tensor]:
    spans = zip([None, *edges], [*edges, None], strict=True)
    return [getitem(x, (*[slice(None)] * axis, slice(*span))) for span in spans]


def _is_count(indices_or_sections: Any) -> bool:
    return not isinstance(indices_or_sections, list | tuple | range) and not getattr(
        indices_or_sections, "ndim", 0
    )


def _sections(count: Any) -> int:
    if (number := as_int(count)) < 1:
        raise InvalidValue("the number of sections must be larger than 0")
    return number


@lowers(np.split, view=True)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    x = tensor(ary)
    axis = axis_of(axis, x.ndim)
    if not _is_count(indices_or_sections):
        return _cut(x, axis, as_ints(indices_or_sections))
    count, size = _sections(indices_or_sections), shape(x)[axis]
    if isinstance(size, int) and size % count:
        raise InvalidValue(f"array split does not result in an equal division: {size} by {count}")
    each = dims.floordiv(size, count)
    x = conform(x, axis, each * count)
    return [along(x, axis, each * i, each) for i in range(count)]


@lowers(np.array_split, view=True)
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    x = tensor(ary)
    axis = axis_of(axis, x.ndim)
    if not _is_count(indices_or_sections):
        return _cut(x, axis, as_ints(indices_or_sections))
    count, size = _sections(indices_or_sections), shape(x)[axis]
    each = dims.floordiv(size, count)
    edges = [0, *(each * i + dims.minimum(size - each * count, i) for i in range(1, count)), size]
    return [along(x, axis, start, stop - start) for start, stop in itertools.pairwise(edges)]


@lowers(np.unstack, view=True)
def _unstack(x: Any, *, axis: Any = 0) -> tuple[Tensor, ...]:
    x = tensor(x)
    axis = axis_of(axis, x.ndim)
    return tuple(getitem(x, (*[slice(None)] * axis, i)) for i in range(as_int(x.shape[axis])))
