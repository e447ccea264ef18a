"""One kernel for each op: `kernel(xp, *arrays, **attrs)`, where `xp` is NumPy or CuPy.

Operands are never written. A view op may return a view; any other returns
memory of its own. Structural kernels keep to what both modules do alike. The elementwise ones
run on NumPy only, because CuPy's division, powers and casts differ; a GPU gets generated code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tapewire.errors import InvalidValue, by_name
from tapewire.ir.dtypes import FLOAT64, INT64, UINT64, DType, accumulator
from tapewire.ir.elementwise import ELEMENTWISE
from tapewire_service.kernels import indexing
from tapewire_service.kernels.updates import IN_PLACE

Kernel = Callable[..., Any]


def _ufunc(name: str) -> Kernel:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def check_exponent(xp: Any, exponent: Any) -> None:
    if exponent.dtype.kind == "i" and bool((exponent < 0).any()):
        raise InvalidValue("integers to negative integer powers are not allowed")


def _power(xp: Any, base: Any, exponent: Any) -> Any:
    check_exponent(xp, exponent)
    return xp.power(base, exponent)


def _chain(xp: Any, g: Any, d: Any) -> Any:
    return xp.where(g == 0, g, g * d)


def _on_a_copy(update: Kernel) -> Kernel:
    return lambda xp, x, *rest, **attrs: update(xp, x.copy(), *rest, **attrs)


def _require(xp: Any, condition: Any, x: Any, error: str, message: str) -> Any:
    if not condition:
        raise by_name(error)(message)
    return x.copy()


def _wide(dtype: DType) -> DType:
    """What to accumulate in: CuPy would sum float16 in float16, and lacks narrow int loops."""
    return {"i": INT64, "u": UINT64}.get(dtype.kind) or accumulator(dtype)


def _accumulating(name: str) -> Kernel:
    def kernel(xp: Any, x: Any, axes: Any = None, axis: Any = None) -> Any:
        wide = x.astype(_wide(x.dtype), copy=False)
        return getattr(wide, name)(axis=axis if axes is None else axes).astype(x.dtype, copy=False)

    return kernel


def _position(name: str) -> Kernel:
    def kernel(xp: Any, x: Any, axis: int) -> Any:
        found = getattr(x, name)(axis=axis)
        if x.dtype.kind == "f" and xp.__name__ != "numpy":  # CuPy may pick any NaN, not the first
            nans = xp.isnan(x)
            found = xp.where(nans.any(axis=axis), nans.argmax(axis=axis), found)
        return found.astype(INT64, copy=False)

    return kernel


def _recurrence(xp: Any, a: Any, b: Any) -> Any:
    """y[i] = a[i] * y[i - 1] + b[i] from y[0] = b[0], in log2(n) passes."""
    scale, y = a.astype(FLOAT64), b.astype(FLOAT64)
    reach = 1
    while reach < y.shape[0]:
        y[reach:] = y[reach:] + _chain(xp, y[:-reach], scale[reach:])
        scale[reach:] = _chain(xp, scale[:-reach], scale[reach:])
        reach *= 2
    return y.astype(b.dtype, copy=False)


def _matmul(xp: Any, a: Any, b: Any) -> Any:
    # NumPy has no BLAS path for float16. cuBLAS has one, and accumulates in float32.
    wide = accumulator(a.dtype) if xp.__name__ == "numpy" else a.dtype
    if wide == a.dtype:
        return xp.matmul(a, b)
    return xp.matmul(a.astype(wide), b.astype(wide)).astype(a.dtype)


KERNELS: dict[str, Kernel] = {
    **{name: _ufunc(name) for name in (*ELEMENTWISE, "where")},
    "power": _power,
    "chain": _chain,
    "cast": lambda xp, x, dtype: x.astype(dtype),
    "constant": lambda xp, value: xp.asarray(value.array()),
    "dim": lambda xp, value: xp.full((), value, INT64),
    "iota": lambda xp, size: xp.arange(size, dtype=INT64),
    "identity": lambda xp, x: x,
    "stop_gradient": lambda xp, x: x,
    "reassign": lambda xp, old, new: new,
    "broadcast": lambda xp, x, shape: xp.broadcast_to(x, shape),
    "reshape": lambda xp, x, shape: x.reshape(shape),
    "transpose": lambda xp, x, axes: x.transpose(axes),
    "slice": lambda xp, x, starts, sizes, steps: x[indexing.window(starts, sizes, steps)],
    "dynamic_slice": indexing.dynamic_slice,
    "require": _require,
    "concatenate": lambda xp, *parts, axis: xp.concatenate(parts, axis=axis),
    "gather": indexing.gather,
    **{name: _on_a_copy(update) for name, update in IN_PLACE.items()},
    "sum": _accumulating("sum"),
    "prod": _accumulating("prod"),
    "cumsum": _accumulating("cumsum"),
    "max": lambda xp, x, axes: x.max(axis=axes),
    "min": lambda xp, x, axes: x.min(axis=axes),
    "argmax": _position("argmax"),
    "argmin": _position("argmin"),
    "recurrence": _recurrence,
    "matmul": _matmul,
}
