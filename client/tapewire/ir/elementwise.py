"""The elementwise ops, under NumPy's names. Operands share one shape and one dtype."""

from __future__ import annotations

from typing import NamedTuple


class Signature(NamedTuple):
    arity: int
    kinds: str  # the `dtype.kind`s that it takes
    predicate: bool = False  # whether the result is bool, rather than the operands' dtype


_ROWS: list[tuple[Signature, str]] = [
    (Signature(1, "fc"), "exp exp2 expm1 log log2 log10 log1p sqrt"),
    (Signature(1, "fc"), "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"),
    (Signature(1, "f"), "cbrt floor ceil trunc rint"),
    (Signature(1, "iufc"), "negative"),
    (Signature(1, "iuf"), "absolute sign"),
    (Signature(1, "iu"), "invert"),
    (Signature(1, "b"), "logical_not"),
    (Signature(1, "f", predicate=True), "isnan isinf isfinite signbit"),
    (Signature(2, "iufc"), "add subtract multiply power"),
    (Signature(2, "iuf"), "floor_divide remainder fmod maximum minimum"),
    (Signature(2, "fc"), "divide"),
    (Signature(2, "f"), "arctan2 hypot copysign logaddexp"),
    (Signature(2, "iu"), "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
    (Signature(2, "b"), "logical_and logical_or logical_xor"),
    (Signature(2, "biufc", predicate=True), "equal not_equal"),
    (Signature(2, "biuf", predicate=True), "less less_equal greater greater_equal"),
    (Signature(1, "f"), "erf erfc gammaln"),  # SciPy's
    (Signature(2, "u"), "threefry"),  # random bits, from a key and a counter
    # chain(g, d) is g * d, but 0 wherever g is 0, even if d is infinite or NaN.
    (Signature(2, "fc"), "chain"),
]

ELEMENTWISE: dict[str, Signature] = {name: row for row, names in _ROWS for name in names.split()}
POINTWISE = frozenset({*ELEMENTWISE, "where", "cast"})
