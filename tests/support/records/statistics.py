"""Records of statistics, sampled functions and the ufuncs' methods."""

from tests.support.records.base import CUBE, M, bools, cplx, each, ints, positive, real, record

record(
    "np.average(x, 1, y), np.average(x, returned=True), np.average(x, weights=x * x)",
    M,
    positive(4),
)
record("np.average(x, (2, 1), y, True, keepdims=True)", ints(2, 3, 4), positive(4, 3))
record("np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(x[0]), np.cov(x[0], x[1])", M)
record(
    "np.cov(x, aweights=y), np.cov(x, fweights=z, aweights=y, ddof=0)",
    M,
    positive(4),
    ints(4, low=1),
)
record("np.corrcoef(x), np.corrcoef(x[0], x[1]), np.corrcoef(x, rowvar=False)", real(5, 6))
record("np.cov(x), np.corrcoef(x)", cplx(2, 5))

record("np.median(x), np.median(x, 1), np.median(x, (0, 2), keepdims=True)", CUBE)
record("np.median(x, 0), np.quantile(x, 0.3), np.percentile(x, 50, method='lower')", ints(4, 3))
record(
    "np.quantile(x, y, 1), np.percentile(x, [0, 35, 100], keepdims=True)", M, real(2, low=0, high=1)
)
METHODS = """lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation
hazen weibull median_unbiased normal_unbiased interpolated_inverted_cdf"""
each("np.quantile(x, [0, 0.1, 0.25, 0.3125, 0.4375, 0.9, 1], method='FUNCTION')", METHODS, real(8))

HOLES = "x = np.where(np.cumsum(np.ones_like(x, int)).reshape(x.shape) % 3 == 0, np.nan, x); "
SKIPPING = "sum prod mean var std max min argmax argmin cumsum cumprod median"
each(HOLES + "np.nanFUNCTION(x), np.nanFUNCTION(x, 1)", SKIPPING, real(3, 5))
record(HOLES + "np.nanquantile(x, 0.3, 1), np.nanpercentile(x, [10, 60])", real(3, 5))
record(HOLES + "np.median(x), np.quantile(x, 0.3, 0)", real(3, 5), smooth=False)
each("np.FUNCTION(x, 0)", "nansum nanmax nanmean nanstd", ints(3, 4))

record(
    "np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=0, append=y), np.diff(x > 0)", M, real(3, 1)
)
record("np.ediff1d(x), np.ediff1d(x, y, [1, 2]), np.diff(x, 9), np.diff(x, 0)", M, real())
record(
    "np.gradient(x), np.gradient(x, 0.5, axis=1, edge_order=2), np.gradient(x[0], y)", M, positive()
)
record(
    "np.gradient(x, 2, y.cumsum()), np.gradient(x, y.cumsum(), axis=1, edge_order=2)",
    M,
    positive(4),
    ulps=64,
)
record("np.gradient(x)", ints(2))
record(
    "np.trapezoid(x), np.trapezoid(x, y, axis=0), np.trapezoid(x, x), np.trapezoid(y, dx=2)",
    M,
    real(3),
)
record(
    "np.unwrap(x * 4), np.unwrap(x, axis=0, period=1), np.unwrap(y, period=4)", M, ints(9, high=9)
)
record(
    "np.interp(x, y.cumsum() - 2, z), np.interp(x, [-1, 1], z[:2], 5, 7)", M, positive(3), real(3)
)
record("np.interp(x, y, z, period=1.5), np.interp(x, y[:1], z[:1])", M, real(3), cplx(3), ulps=64)
record(
    "np.interp(x, [0, 1, 1, 2], [5, 6, 7, 8]), np.interp(x, [0, 2], [np.inf, 1])",
    ints(20, low=-1, high=4),
)
MODES = "for mode in ('full', 'same', 'valid') for a, b in ((x, y), (y, x))"
for pair in [(real(7), real(4)), (real(6), real(3)), (cplx(4), cplx(2)), (ints(5), bools(5))]:
    each(f"[np.FUNCTION(a, b, mode) {MODES}]", "convolve correlate", *pair)

record("np.histogram(x), np.histogram(x, 3, (-1, 1), weights=x), np.histogram_bin_edges(x, 2)", M)
record("np.histogram(x, np.sort(y)), np.histogram(x, 4, density=True)", real(20), real(4))
record("np.histogram(x, 6), np.histogram(x, [0, 1, 3]), np.histogram(x * 0, 2)", ints(20, high=7))
record("np.histogram(x, 'sturges')", real(20), traced=False, smooth=False, halves=False)
record(
    "np.histogram2d(x, y, 3), np.histogram2d(x, y, (2, [-1, 0, 2]), weights=x)",
    real(20),
    real(20),
    halves=False,
)
record("np.histogramdd(x, (2, 3), [(-1, 1), (0, 2)], True)", real(20, 2), named=False)
record("np.bincount(x, minlength=5), np.bincount(x, y, 4)", ints(9), real(9))
record("np.bincount([0, 3, 3], x)", real(3), named=False)
record("np.bincount(x), np.bincount(x, y, 2), np.bincount(x[:0])", ints(9), real(9), traced=False)
record(
    "np.isin(x, y), np.isin(x, [1.5, 2], invert=True), np.isin(x * 1j, y * 1j), np.isin(x, [])",
    ints(3, 4, high=9),
    ints(4),
)

each(
    "np.FUNCTION.reduce(x), np.FUNCTION.accumulate(x, 1), np.FUNCTION.outer(x, y)",
    "add multiply maximum minimum fmax logaddexp hypot subtract divide",
    positive(3, 5),
    positive(2),
)
each(
    "np.FUNCTION.reduce(x, None), np.FUNCTION.accumulate(x)",
    "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor gcd add",
    ints(5, 2, high=13, dtype="int8"),
)
record("np.logaddexp.reduce(x, (0, 1), keepdims=True, initial=1, where=y)", M, bools(4))
record(
    "np.logaddexp.reduce(x), np.subtract.reduce(x, initial=2), np.maximum.accumulate(x)",
    real(0, 2),
    smooth=False,
)
each(
    "np.FUNCTION.at(x, y, z); x",
    "add subtract multiply maximum minimum divide",
    M,
    ints(7, low=-3),
    positive(7, 4),
)
record(
    "np.add.at(x, (y, y), 1); np.add.at(x, (0, slice(2)), 2); np.negative.at(x, y); x", M, ints(5)
)
record("np.add.at(x, x > 0, 1); np.add.at(y, y % 2, 0.6); x, y", M, ints(5))
record(
    "np.gcd(x, y), np.lcm(x, y), np.bitwise_count(x * 99999)",
    ints(9, low=-30, high=30),
    ints(9, low=-9, high=9),
)
record("np.frexp(x), np.frexp(x * 0), np.sinc(x), np.sinc(x / 50), np.fix(x)", M)
record("np.allclose(x, y), np.allclose(x, x), np.array_equal(x, y), np.array_equal(x, x[0])", M, M)
record("x = np.where(y, np.inf, 1.0) * x; np.isposinf(x), np.isneginf(x)", M, bools(4))
record(
    "np.add(x, 0.5, out=y, casting='unsafe'); y, np.can_cast(x, int), y.view('u8')", M, ints(3, 4)
)
record(
    "y[0] = np.nan; np.convolve(x, y), np.correlate(y, x, 'same')", real(7), real(4), smooth=False
)
