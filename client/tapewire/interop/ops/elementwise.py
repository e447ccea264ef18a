"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Literal

import numpy as np

from tapewire import nn
from tapewire.interop.ops.table import Array, ElementType, Like, Setting, op
from tapewire.interop.values import cast
from tapewire.ir import dtypes
from tapewire.ir.dtypes import FLOAT64, INT64
from tapewire.tracer.primitives import bind
from tapewire.tracer.tensor import Tensor

_LARGEST = float(np.finfo(np.float32).max)
_NAMED_ALIKE = """Abs Sign Reciprocal Floor Ceil Sqrt Exp Expm1 Log Log1p IsNaN
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Add Equal Less Greater"""
_UFUNCS: dict[str, np.ufunc] = {name: getattr(np, name.lower()) for name in _NAMED_ALIKE.split()}
_UFUNCS |= {"Neg": np.negative, "Round": np.rint, "Sub": np.subtract, "Mul": np.multiply}
_UFUNCS |= {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}
_UFUNCS |= {"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
for _name in ("Not", "And", "Or", "Xor"):
    _UFUNCS[_name] = getattr(np, f"logical_{_name.lower()}")
    _UFUNCS[f"Bitwise{_name}"] = getattr(np, f"bitwise_{_name.lower()}")


def _register(name: str, ufunc: np.ufunc) -> None:
    op(name)((lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda *parts: reduce(ufunc, parts)))


for _name, _ufunc in _UFUNCS.items():
    _register(_name, _ufunc)


@op("Mean", widens=True)
def _mean(*parts: Array) -> Array:
    return reduce(np.add, parts) / len(parts)


@op("Div")
def _divide(a: Array, b: Array) -> Array:
    """Integers divide toward zero, as in C."""
    return a / b if dtypes.is_inexact(a.dtype) else (a - np.fmod(a, b)) // b


@op("Mod")
def _mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@op("Pow", widens=True)
def _power(base: Array, exponent: Setting) -> Array:
    if not dtypes.is_inexact(base.dtype):
        wide = FLOAT64 if dtypes.is_inexact(exponent.dtype) else INT64
        return cast(base, wide) ** cast(exponent, wide)
    rounded = cast(exponent, base.dtype)
    power = base**rounded
    if dtypes.is_inexact(exponent.dtype):
        return power
    has_become_even = (exponent % 2 == 1) & (rounded % 2 == 0)  # as a large odd integer does
    return np.where(has_become_even & np.signbit(base), -power, power)


@op("BitShift")
def _shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << count if direction == "LEFT" else x >> count


@op("IsInf")
def _is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


@op("Where")
def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@op("Clip", since=11)
def _clip(x: Array, min: Setting = None, max: Setting = None) -> Array:
    """The whole gradient goes to `x` at a bound, as in PyTorch's `clamp`."""
    x = x if min is None else np.where(x < min, min, x)
    return x if max is None else np.where(x > max, max, x)


@op("Clip", since=6, widens=True)
def _clip_by_attributes(x: Array, *, min: float = -_LARGEST, max: float = _LARGEST) -> Array:
    return _clip(x, min, max)


@op("Cast", since=6)
def _cast(x: Array, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Array:
    """The last two attributes concern only 8-bit floats, which are refused."""
    return cast(x, to)


@op("CastLike")
def _cast_like(x: Array, like: Like, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, like.dtype)


@op("Erf", widens=True)
def _erf(x: Array) -> Array:
    x = x if dtypes.is_inexact(x.dtype) else cast(x, FLOAT64)
    return bind("erf", x) if isinstance(x, Tensor) else np.vectorize(math.erf, otypes=[float])(x)


@op("Relu")
def relu(x: Array) -> Array:
    return nn.relu(x) if isinstance(x, Tensor) else np.maximum(x, 0)  # which may be a size


@op("Sigmoid", widens=True)
def sigmoid(x: Array) -> Array:
    small = np.exp(np.where(x < 0, x, -x))
    return np.where(x < 0, small, 1) / (1 + small)


@op("LeakyRelu", widens=True)
def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x > 0, x, alpha * x)


@op("PRelu", since=7)
def _parametric_relu(x: Array, slope: Array) -> Array:
    return np.where(x > 0, x, slope * x)


@op("ThresholdedRelu", widens=True)
def _thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op("Elu", widens=True)
def _elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


@op("Selu", since=6, widens=True)
def _selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return gamma * _elu(x, alpha=alpha)


@op("Celu", widens=True)
def _celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x) / alpha))


@op("Gelu", widens=True)
def _gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return nn.gelu(x, approximate=approximate)


@op("GeGLU", widens=True)
def _gated_gelu(a: Array, b: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return _gelu(a, approximate=approximate) * b


@op("Swish", widens=True)
def _swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@op("SwiGLU", widens=True)
def _gated_swish(a: Array, b: Array, *, alpha: float = 1.0) -> Array:
    return _swish(a, alpha=alpha) * b


@op("HardSigmoid", widens=True)
def _hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return _clip(alpha * x + beta, 0, 1)


@op("HardSwish", widens=True)
def _hard_swish(x: Array) -> Array:
    return x * _hard_sigmoid(x, alpha=1 / 6)


@op("Softplus", widens=True)
def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@op("Softsign", widens=True)
def _softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@op("Mish", widens=True)
def _mish(x: Array) -> Array:
    return x * np.tanh(_softplus(x))


@op("Shrink", widens=True)
def _shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
