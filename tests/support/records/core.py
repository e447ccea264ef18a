"""Records of arithmetic, reductions, products, shapes and indexing."""

from tests.support.records.base import CUBE, M, bools, each, ints, positive, real, record

# Elementwise
each("np.FUNCTION(x)", "exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh cbrt square", M)
each("np.FUNCTION(x)", "negative positive absolute fabs sign floor ceil trunc rint conjugate", M)
each(
    "np.FUNCTION(x)",
    "deg2rad radians rad2deg isnan isinf isfinite signbit logical_not",
    real(3, low=-0.1, high=0.1),
)
each("np.FUNCTION(x)", "degrees tan arcsin arccos arctanh", real(5, low=-0.7, high=0.7))
each("np.FUNCTION(x)", "log log2 log10 log1p sqrt reciprocal", positive(3, 4))
record("np.arccosh(x + 1)", positive(5))
each("np.FUNCTION(x, y)", "add subtract multiply maximum minimum fmax fmin", M, real(4))
each("np.FUNCTION(x, y)", "arctan2 hypot copysign logaddexp heaviside", real(3, 1), real(4))
record("np.divide(x, y)", M, positive(4))
BETWEEN_STEPS = real(3, 4, low=-2.8, high=-2.2), real(4, low=0.95, high=1.05)
each("np.FUNCTION(x, y)", "floor_divide remainder fmod divmod", *BETWEEN_STEPS)
each("np.FUNCTION(x, y)", "power float_power", positive(3, 4), real(4))
each("np.FUNCTION(x, y)", "equal not_equal less less_equal greater greater_equal", ints(9), ints(9))
each("np.FUNCTION(x, y)", "logical_and logical_or logical_xor", ints(9), bools(9))
each(
    "np.FUNCTION(x, y)",
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift",
    ints(9),
    ints(9),
)
record("np.invert(x), ~y", ints(4), bools(4))
record("x ** 2, x ** 3, x ** 0.5, x ** -1, x ** 0, 2 ** x", positive(4))
record("-x + 1, 1 - x, 2 * x, 1 / x, abs(x), x // 0.7, 3 % x, +x", positive(4))
record("np.where(z, x, y), np.where(z, 0, x)", M, real(4), bools(3, 1))
record("np.clip(x, -1, 1), x.clip(y, None), np.clip(x, max=0.5)", M, real(4))
record("np.clip(x, -1000, 1)", ints(5, dtype="int8"))
record("np.round(x), x.round(1), np.around(x * 100, -1)", M)
record("np.isclose(x, y), np.isclose(x, x + 1e-9)", M, M)
record("np.nan_to_num(np.where(y, x, np.nan), nan=3.0)", M, bools(4))
record("x.astype(np.int32), x.astype(bool), np.astype(x, 'float16')", M, smooth=False)
record("np.add(x, y, dtype=np.float32)", ints(3), ints(3), smooth=False)

# Reductions
for options in ("", ", axis=1", ", axis=(0, -1), keepdims=True", ", axis=()"):
    each(f"np.FUNCTION(x{options})", "sum prod mean max min var", CUBE)
each("np.FUNCTION(x, axis=0)", "std ptp amax amin cumsum argmax argmin", CUBE)
each("np.FUNCTION(x)", "sum prod mean max cumsum argmax all", real())
each("np.FUNCTION(x, axis=0)", "sum prod any all cumsum", real(0, 3))
each("np.FUNCTION(x, axis=1)", "max argmin mean", real(0, 3))
each("np.FUNCTION(x, axis=1)", "sum prod mean max min var cumsum argmax", ints(3, 4, dtype="int8"))
each("np.FUNCTION(x, axis=1)", "sum max min any all count_nonzero argmax cumsum", bools(5, 2))
record("x.sum(), x.sum(0, np.uint8), x.mean(), x.cumsum()", ints(9, 2, high=255, dtype="uint8"))
record("x.var(ddof=1), x.std(1, keepdims=True), x.argmax(keepdims=True), x.argmin()", M)
record("np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True)", M)
record("[np.linalg.norm(x, p) for p in (0, 1, 3, np.inf, -np.inf)]", real(5))

# Products
for a, b in [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4, 5)),
]:
    record("x @ y, np.dot(x, y)", real(*a), real(*b))
record("np.matmul(x, y), np.linalg.matmul(x, y)", real(2, 1, 3, 4), real(5, 4, 2))
record("x @ y", real(3, 0), real(0, 2))
record(
    "x @ y, x.dot(z)",
    ints(3, 4, dtype="int8", high=100),
    ints(4, 2, dtype="int8", high=100),
    bools(4),
)
record("x @ y", bools(3, 4), bools(4, 2))
record("np.inner(x, y), np.outer(x, y), np.dot(x, 2.0)", M, real(2, 4))
record("np.tensordot(x, y), np.tensordot(x, y, ([2], [1])), np.tensordot(y, y, 0)", CUBE, M)

# Shapes
record("x.reshape(-1, x.shape[-1]), np.reshape(x, (x.shape[1], -1)), x.ravel(), x.flatten()", CUBE)
record("x.T, x.transpose(1, 0, 2), x.mT, np.swapaxes(x, 0, -1), x.T.reshape(-1)", CUBE)
record("np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.linalg.matrix_transpose(x)", CUBE)
record("np.expand_dims(x, (0, -1)), np.squeeze(x, 1), np.copy(x), x.copy()", real(3, 1, 2))
record("x.squeeze()", real(1, 3, 1), named=False)
record("np.broadcast_to(x, y.shape), np.broadcast_arrays(x, y)", real(3, 1), CUBE)
record("np.flip(x), np.flip(x, 1), np.tril(x), np.triu(x, 1)", CUBE)
record("np.atleast_1d(x), np.atleast_2d(x, y)", real(), real(3))
record("x * np.size(x) + np.ndim(x) + np.shape(x)[0] + np.size(x, 1) + x.nbytes * 0.01", M)
record(
    "np.zeros_like(x), np.ones_like(x, int), np.full_like(x, y), np.empty_like(x).shape[0] * y",
    M,
    real(),
)
record("x.astype(np.result_type(x, 1, y))", ints(3, dtype="int8"), ints(3, dtype="uint8"))

# Joining
record("np.concatenate([x, y, x], axis=1), np.concatenate((x, y), None)", M, real(3, 2))
record("np.concatenate([x, y, [1, 2]])", real(0), ints(3))
record("np.stack([x, y]), np.stack((x, y, x), -1), np.append(x, y)", M, M)
record("np.vstack([x, y]), np.hstack([y, y]), np.column_stack([x.T, y])", M, real(4))
record("np.split(x, 2, axis=1), np.split(x, [1, 2]), np.array_split(x, 3, -1)", M)
record("np.unstack(x, axis=1), list(x)", M, named=False)

# Indexing
record("x[1:] - x[:-1], x[:, 2:] * x[:, :-2], x[-2:] + x[:2], x[:, : y.shape[0]] * y", M, real(2))
record("x[1], x[-1, 2], x[..., 0], x[None, :, None], x[()], x[1, 2, 3]", CUBE)
record("x[1:], x[:-1, ::2], x[::-1, 3:0:-2], x[5:], x[-9:9], x[2:1]", M)
record("x[y], x[:, y], x[y, y], x[y[:, None], y], x[[2, 0, 2, -1]]", M, ints(5, low=-3))
record(
    "x[y, :, y], x[0, :, y], x[:, y, 1], x[None, y, ..., 1:]", CUBE, ints(5, high=2, dtype="uint8")
)
record("x[y]", M, ints())
record("x[y], x[[]]", M, ints(0))
record("x[np.array([True, False, True])], x[:, np.arange(4) > 1]", M, named=False)
record("np.take(x, y), x.take(y, 1), np.take(x, y * 9, 0, mode='wrap')", M, ints(2, 2))
record("np.take(x, y * 9 - 5, 0, mode='clip')", M, ints(5))
record("np.take_along_axis(x, y, 1), np.take_along_axis(x, y[0], None)", M, ints(3, 2))

# Changing in place
record("x[:, y] = z; x[y] += x[y - 1]; x[y, y] *= 2; x[1:, y[()]][0] = 5; x", M, ints(), real(3))
record("row = x[y[()]]; x += 1; row, x[None, ..., y, [0, 1]]", CUBE, ints(high=2, dtype="int32"))
record("x[1:] = y; x", M, real(4))
record("x[y] = z; x", M, ints(6), real(6, 4))
record("x[y, 1:3] += 1; x", M, ints(6))
record("x[x > 0] = y; x", M, real())
record("v = x[::-1, 1:]; v *= y; v.T[0] = 1; x, v", M, real())
record("v = x.reshape(-1); x[0] **= 2; v", M)
record("s = x[0, 0]; s += 1; x[0, 0] = 7; s, x", M)
record("np.multiply(x, y, out=x); x", M, real(4))
record("np.copyto(x, y, where=z); x", M, real(4), bools(3, 1))
record("x[0].fill(y); x", M, real())
record("x - x[:1], x[:, -1:] * x, x[2:3] + x[:1]", M)
record("x[np.zeros(0, bool)], x[np.zeros((0, 0), bool)], x[:, np.zeros(0, bool)]", M)
