"""The elementwise ops, under NumPy's names. Operands share one shape and one dtype."""

from __future__ import annotations

from typing import NamedTuple


class Signature(NamedTuple):
    arity: int
    kinds: str  # the `dtype.kind`s that it takes
    predicate: bool = False  # whether the result is bool, rather than the operands' dtype


_ROWS: list[tuple[Signature, str]] = [
    (Signature(1, "f"), "exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil trunc rint"),
    (Signature(1, "f"), "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"),
    (Signature(1, "iuf"), "negative absolute sign"),
    (Signature(1, "iu"), "invert"),
    (Signature(1, "b"), "logical_not"),
    (Signature(1, "f", predicate=True), "isnan isinf isfinite signbit"),
    (Signature(2, "iuf"), "add subtract multiply floor_divide remainder fmod power"),
    (Signature(2, "iuf"), "maximum minimum"),
    (Signature(2, "f"), "divide arctan2 hypot copysign logaddexp"),
    (Signature(2, "iu"), "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
    (Signature(2, "b"), "logical_and logical_or logical_xor"),
    (Signature(2, "biuf", predicate=True), "equal not_equal less less_equal greater greater_equal"),
    # Not NumPy's: chain(g, d) is g * d, but 0 wherever g is 0, even if d is infinite or NaN.
    (Signature(2, "f"), "chain"),
]

ELEMENTWISE: dict[str, Signature] = {name: row for row, names in _ROWS for name in names.split()}
POINTWISE = frozenset({*ELEMENTWISE, "where", "cast"})
