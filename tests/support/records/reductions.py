"""Records of reductions' options, and of running totals."""

from tests.support.records.base import CUBE, M, bools, cplx, each, ints, real, record

each("np.FUNCTION(x, 1, where=y, initial=0.5)", "sum prod max min", CUBE, bools(3, 4))
each("np.FUNCTION(x, (0, 2), keepdims=True, initial=y)", "sum prod max min", CUBE, real())
each("np.FUNCTION(x, 0, initial=-1)", "sum max min", real(0, 3))
each("np.FUNCTION(x, where=y, initial=1)", "sum max min", ints(9, dtype="uint8"), bools(9))
each("np.FUNCTION(x, 1, where=y)", "any all", bools(5, 2), bools(2))
each("np.FUNCTION(x, 1, where=x < x.max(1, keepdims=True))", "mean var std", M)
record("np.sum(x, 0, None, y); np.max(x, 1, z); y, z", M, real(4), real(3))
record("x.mean(0, out=y); np.cumsum(x, 1, None, x); x, y", M, real(4))
record("np.std(x, 0, None, None, 1, True), np.ptp(x, 0, None, True), np.var(x, correction=1)", M)
record("np.var(x, 1, mean=y), np.std(x, 1, mean=x.mean(1, keepdims=True))", M, real(3, 1))
record("np.var(x, dtype=np.float32), np.mean(x, dtype=int), np.prod(x, dtype=bool)", ints(9))
each("np.FUNCTION(x, axis=1)", "sum prod mean var std max min argmax argmin cumprod", cplx(3, 4))
record("x = x + 1j * y; x.max(), x.min(0), x.argmax(1), x.argmin()", ints(5, 4), ints(5, 4))

record("np.cumprod(x), np.cumprod(x, 1), np.cumprod(x > 0, 0, bool)", M)
record("np.cumprod(x), np.cumprod(x, 1, np.int8)", ints(5, 9, low=1, high=99, dtype="int8"))
record("np.cumprod(x), np.cumprod(y, 0), np.cumprod(z, 0)", real(), real(0, 3), ints(0, 3))
each("np.FUNCTION(x, axis=1, include_initial=True)", "cumulative_sum cumulative_prod", M)
each("np.FUNCTION(x)", "cumulative_sum cumulative_prod", ints(5, low=1, dtype="uint8"))
