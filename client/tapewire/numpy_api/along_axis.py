"""Helpers that many lowerings share, chiefly those that work along an axis."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tapewire.errors import InvalidValue, Unsupported
from tapewire.ir import dims
from tapewire.ir.dtypes import BOOL
from tapewire.tracer.lowering import Lowering, name_of, store
from tapewire.tracer.numpy_registry import TABLE
from tapewire.tracer.primitives import (
    axes_of,
    axis_of,
    bind,
    broadcast_all,
    iota,
    reshape,
    shape,
    shapes_agree,
    tensor,
    transpose,
)
from tapewire.tracer.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def reduces(*keys: Any) -> Callable[[F], F]:
    """Register a lowering as `lowers` does, for a function with a reduction's kind of `out`.

    Such an `out` may be given by position, and must have exactly the result's shape. The function
    names `out` where NumPy's signature has it, but never receives the array.
    """

    def register(function: F) -> F:
        for key in keys:
            TABLE[key] = _storing(function, name_of(key))
        return function

    return register


def _storing(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap `function` as a lowering that takes `out` from its arguments and stores to it."""
    lowering = Lowering(function, name)
    at = [*inspect.signature(function).parameters].index("out")

    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if len(args) > at:
            out, args = args[at], (*args[:at], None, *args[at + 1 :])
        out = out[0] if type(out) is tuple and len(out) == 1 else out
        if out is None:
            return lowering(*args, **kwargs)
        if not isinstance(out, Tensor):
            raise Unsupported(f"{name} cannot store a tensor's values in an ndarray; drop `out`")
        result = lowering(*args, **kwargs)
        if not shapes_agree(shape(result), shape(out)):
            raise InvalidValue(f"{name} gives shape {shape(result)}, but out has {shape(out)}")
        store(out, result, True)
        return out

    return call


def require(condition: Any, x: Tensor, message: str, error: type = InvalidValue) -> Any:
    """Return `x` behind a run-time check, which raises `error` unless all of `condition` holds."""
    holds = tensor(condition, BOOL)
    everywhere = holds.all() if holds.ndim else holds  # a constant then needs no check at all
    return bind("require", everywhere, x, error=error.__name__, message=message)


def flat(x: Any) -> Any:
    x = tensor(x)
    return reshape(x, [dims.product(shape(x))])


def reduced_axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    """The axes that a reduction's `axis` argument names, sorted and not negative."""
    if not x.ndim and type(axis) is int and axis in (0, -1):  # NumPy allows these on a scalar
        return ()
    return tuple(sorted(axes_of(axis, x.ndim)))


def one_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """The array and the axis, for a function to which `axis=None` means the flattened array."""
    x = tensor(a)
    x = flat(x) if axis is None or not x.ndim else x
    return x, axis_of(0 if axis is None else axis, x.ndim)


def kept(result: Tensor, x: Tensor, axes: Sequence[int], keepdims: Any) -> Any:
    """Apply `keepdims`: if it is true, give `result` the reduced `axes` of `x` back, of size 1."""
    if not keepdims:
        return result
    return reshape(result, [1 if i in axes else d for i, d in enumerate(shape(x))])


def lanes(x: Tensor, axes: Sequence[int]) -> Any:
    """Merge these axes of `x` into one last axis, so that each row is one lane to reduce."""
    rest = [i for i in range(x.ndim) if i not in axes]
    sizes = [*(shape(x)[i] for i in rest), dims.product(shape(x)[i] for i in axes)]
    return reshape(transpose(x, [*rest, *axes]), sizes)


def counting(x: Tensor, axis: int) -> Any:
    """The indices along one axis of `x`, in a shape that broadcasts against `x`."""
    return reshape(iota(shape(x)[axis]), [d if i == axis else 1 for i, d in enumerate(shape(x))])


def picked(x: Tensor, at: Tensor, axis: int) -> Any:
    """Gather from `x` as `np.take_along_axis` does, but `at` may have extra leading axes."""
    grid = [at if i == axis else counting(x, i) for i in range(x.ndim)]
    return bind("gather", x, *broadcast_all(grid))
