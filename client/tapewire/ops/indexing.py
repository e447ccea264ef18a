"""Indexing: a slice for the basic part of an index, then a gather or a scatter for its arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tapewire.core.dispatch import bind, lowers
from tapewire.core.scalars import kind_of
from tapewire.core.sizes import Weak, dim_of
from tapewire.core.tensor import Tensor
from tapewire.errors import InvalidIndex, InvalidValue, NeedsValue, Unsupported, quote
from tapewire.ir import dims
from tapewire.ir.dims import Dim, Shape
from tapewire.ir.dtypes import BOOL, INT64, UINT64
from tapewire.ops.basics import (
    as_int,
    axis_of,
    broadcast,
    broadcast_all,
    cast,
    holds_tensors,
    iota,
    reshape,
    shape,
    tensor,
    transpose,
)


def _entries(index: Any) -> list[Any]:
    """Each entry as None, Ellipsis, a slice, a dim, a tensor or an ndarray."""
    entries: list[Any] = []
    for x in index if isinstance(index, tuple) else (index,):
        if x is None or x is Ellipsis or isinstance(x, slice):
            entries.append(x)
        elif (kind_of(x) is int and type(x) is not Weak) or isinstance(x, np.integer):
            entries.append(dim_of(x))
        else:
            array = tensor(x) if holds_tensors(x) else np.asarray(x)
            if isinstance(x, list | tuple) and not dims.product(array.shape):
                array = array.astype(INT64)
            if array.dtype.kind not in "biu":
                raise InvalidIndex(
                    "only integers, slices, ellipsis, None and integer or boolean arrays are "
                    f"valid indices, not {quote(x)}"
                )
            entries.append(array)
    return entries


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray)


def _is_mask(entry: Any) -> bool:
    return _is_array(entry) and entry.dtype == BOOL


def _span(piece: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """A slice's start, length and step."""
    step = 1 if piece.step is None else as_int(piece.step)
    if step == 0:
        raise InvalidValue("slice step cannot be zero")
    step = max(-dims.MAX_SIZE, min(step, dims.MAX_SIZE))
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def edge(given: Any, default: Dim) -> Dim:
        if given is None:
            return default
        at = dim_of(given)
        if isinstance(at, int):
            at = max(-dims.MAX_SIZE // 4, min(at, dims.MAX_SIZE // 4))
        return dims.maximum(dims.minimum(_from_start(at, size), high), low)

    start, stop = (
        edge(piece.start, low if step > 0 else high),
        edge(piece.stop, high if step > 0 else low),
    )
    reach = stop - start if step > 0 else start - stop
    return start, dims.floordiv(dims.maximum(reach, 0) + (abs(step) - 1), abs(step)), step


def _from_start(at: Dim, size: Dim) -> Dim:
    """A position that counts from the end if it is negative."""
    if isinstance(at, int):
        return at + size if at < 0 else at
    return at + size * dims.minimum(dims.maximum(-at, 0), 1)


def _positions(entry: Any, size: Dim, axis: int) -> Tensor:
    if isinstance(entry, np.ndarray) and entry.size and isinstance(size, int):
        for extreme in (int(entry.min()), int(entry.max())):
            _check_bounds(extreme, size, axis)
    x: Any = tensor(entry)
    if x.dtype == UINT64:  # which must not wrap round to a valid negative index
        x = np.minimum(x, 2**63 - 1)
    return cast(x, INT64)


def _check_bounds(at: Dim, size: Dim, axis: int) -> None:
    if isinstance(at, int) and isinstance(size, int) and not -size <= at < size:
        raise InvalidIndex(f"index {at} is out of bounds for axis {axis} with size {size}")


def _true_positions(mask: Any, sizes: Shape, axis: int) -> tuple[Any, ...]:
    if (tuple(mask._type.shape) if isinstance(mask, Tensor) else mask.shape) != sizes:
        raise InvalidIndex(
            f"a boolean index of shape {mask.shape} does not match {sizes} at axis {axis}"
        )
    try:
        return np.atleast_1d(np.asarray(mask)).nonzero()
    except NeedsValue:
        raise NeedsValue(
            "the shape of x[mask] depends on the mask's values, so it cannot be traced; "
            "use np.where(mask, x, 0)"
        ) from None


class _Plan(NamedTuple):
    window: dict[str, Any]  # the slice's starts and steps
    sizes: Shape  # and its shape
    basic: Shape  # that shape with integers' axes dropped and new ones added
    axes: list[int]  # the axes of `basic` that arrays index
    arrays: list[Tensor]
    place: int  # where the arrays' own axes go in the result

    def cut(self, x: Tensor) -> Tensor:
        whole = self.sizes == shape(x) and all(step == 1 for step in self.window["steps"])
        if not (whole and all(start == 0 for start in self.window["starts"])):
            x = bind("slice", x, sizes=self.sizes, **self.window)
        return reshape(x, self.basic)

    def paste(self, x: Tensor, new: Tensor) -> Tensor:
        return bind("update_slice", x, reshape(new, self.sizes), **self.window)

    @property
    def fronted(self) -> list[int]:
        return [*self.axes, *(i for i in range(len(self.basic)) if i not in self.axes)]

    @property
    def gathered(self) -> Shape:
        return shape(self.arrays[0]) + tuple(self.basic[i] for i in self.fronted[len(self.axes) :])

    @property
    def arranged(self) -> list[int]:
        """The result's axes, as axes of `gathered`."""
        own, order = self.arrays[0].ndim, range(len(self.gathered))
        return [*order[own : own + self.place], *order[:own], *order[own + self.place :]]


def _plan(old: Shape, entries: list[Any]) -> _Plan:
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not Ellipsis for x in entries)
    if used > len(old):
        raise InvalidIndex(f"too many indices: the array has {len(old)} dimension(s), not {used}")
    if sum(x is Ellipsis for x in entries) > 1:
        raise InvalidIndex("an index can only have a single ellipsis ('...')")
    spans: list[tuple[Dim, Dim, int]] = []
    basic: list[Dim] = []
    axes, arrays = [], []
    advanced = []  # (position in the index, axis of the result), counting integers among arrays

    def whole(count: int) -> None:
        for size in old[len(spans) : len(spans) + count]:
            spans.append((0, size, 1))
            basic.append(size)

    for position, entry in enumerate(entries):
        axis = len(spans)
        if entry is None:
            basic.append(1)
        elif entry is Ellipsis:
            whole(len(old) - used)
        elif isinstance(entry, slice):
            spans.append(_span(entry, old[axis]))
            basic.append(spans[-1][1])
        elif not _is_array(entry):
            advanced.append((position, len(basic)))
            _check_bounds(entry, old[axis], axis)
            spans.append((_from_start(entry, old[axis]), 1, 1))
        else:
            advanced.append((position, len(basic)))
            found = (
                _true_positions(entry, old[axis : axis + entry.ndim], axis)
                if _is_mask(entry)
                else (entry,)
            )
            for part in found:
                axes.append(len(basic))
                basic.append(1) if _is_mask(entry) and not entry.ndim else whole(1)
                arrays.append(_positions(part, basic[-1], axis))
    whole(len(old))
    try:
        arrays = broadcast_all(arrays)
    except InvalidValue:
        shapes = " ".join(str(x.shape) for x in arrays)
        raise InvalidIndex(f"indexing arrays could not be broadcast together: {shapes}") from None
    adjacent = bool(advanced) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    window = {"starts": tuple(s[0] for s in spans), "steps": tuple(s[2] for s in spans)}
    return _Plan(
        window,
        tuple(s[1] for s in spans),
        tuple(basic),
        axes,
        arrays,
        advanced[0][1] if adjacent else 0,
    )


def _gives_view(a: Any, index: Any) -> bool:
    """An integer that is a tensor stands for a NumPy scalar, and so is a basic index."""
    return not any(
        isinstance(x, list | tuple | range | np.ndarray | np.bool_ | bool)
        or (isinstance(x, Tensor) and (x.ndim or x.dtype == BOOL))
        for x in (index if isinstance(index, tuple) else (index,))
    )


@lowers("getitem", view=_gives_view)
def getitem(a: Any, index: Any) -> Tensor:
    x = tensor(a)
    plan = _plan(shape(x), _entries(index))
    x = plan.cut(x)
    if not plan.arrays:
        return x
    x = transpose(bind("gather", transpose(x, plan.fronted), *plan.arrays), plan.arranged)
    x._dense = plan.place == 0
    return x


def _fitted(new: Tensor, target: Shape) -> Tensor:
    extra = max(new.ndim - len(target), 0)
    if all(dim == 1 for dim in shape(new)[:extra]):
        new = reshape(new, shape(new)[extra:])
    return broadcast(new, target)


def updated(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x` after `x[index] = value`."""
    entries, new = _entries(index), tensor(value, x.dtype)
    if len(entries) == 1 and _is_mask(mask := entries[0]) and isinstance(mask, Tensor):
        # No shape depends on the mask if every chosen place gets the same.
        rest = shape(x)[mask.ndim :]
        if shape(mask) == shape(x)[: mask.ndim] and all(
            d == 1 for d in shape(new)[: max(new.ndim - len(rest), 0)]
        ):
            mask = broadcast(reshape(mask, shape(mask) + (1,) * len(rest)), shape(x))
            return bind("where", mask, broadcast(_fitted(new, rest), shape(x)), x)
    plan = _plan(shape(x), entries)
    if not plan.arrays:
        return plan.paste(x, _fitted(new, plan.basic))
    new = _fitted(new, tuple(plan.gathered[axis] for axis in plan.arranged))
    part = transpose(plan.cut(x), plan.fronted)
    part = bind("scatter", part, transpose(new, inverse(plan.arranged)), *plan.arrays)
    part = transpose(part, inverse(plan.fronted))
    is_whole = plan.sizes == shape(x) and all(step == 1 for step in plan.window["steps"])
    return reshape(part, shape(x)) if is_whole else plan.paste(x, part)


def inverse(axes: Any) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


@lowers(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Tensor:
    x = tensor(a)
    at: Any = tensor(indices)
    if isinstance(indices, list | tuple) and 0 in shape(at):
        at = cast(at, INT64)
    if axis is None or not x.ndim:
        x, axis = reshape(x, [dims.product(shape(x))]), 0
    axis = axis_of(axis, x.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise Unsupported(f"numpy.take has no mode {quote(mode)}")
    at = cast(at, INT64) if at.dtype == BOOL or mode != "raise" else at
    if mode != "raise":
        at = at % x.shape[axis] if mode == "wrap" else np.clip(at, 0, x.shape[axis] - 1)
    return getitem(x, (*[slice(None)] * axis, at))


@lowers(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    x, at = tensor(arr), tensor(indices)
    if axis is None:
        x, axis = reshape(x, [dims.product(shape(x))]), 0
    if at.ndim != x.ndim:
        raise InvalidValue("indices and arr must have the same number of dimensions")
    if at.dtype == BOOL:
        raise InvalidIndex("indices must be an integer array")
    axis = axis_of(axis, x.ndim)
    grid = [
        reshape(iota(n), [n if j == i else 1 for j in range(x.ndim)])
        for i, n in enumerate(shape(x))
    ]
    return getitem(x, (*grid[:axis], at, *grid[axis + 1 :]))
