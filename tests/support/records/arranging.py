"""Records of functions that move, repeat or place elements."""

from tests.support.records.base import CUBE, M, bools, cplx, each, ints, real, record

record("np.diag(x), np.diag(x, 1), np.diag(x[0], -1), np.diagflat(x), np.trace(x), x.trace(-1)", M)
record(
    "x.diagonal(1, 2, 0), np.linalg.diagonal(x, offset=-1), np.linalg.trace(x), np.diag(x[0], 9)",
    CUBE,
)
record("d = np.diagonal(x); x += 1; d", M)
record(
    "x[np.diag_indices(x.shape[0])] = 0; x[np.diag_indices_from(x)] += y; x", real(3, 3), real(3)
)
record("x[np.tril_indices_from(x)], x[np.triu_indices_from(x, 1)]", M, named=False)

record("np.roll(x, 1), np.roll(x, -5, 1), np.roll(x, (1, 2), (0, 1)), np.roll(x, y, 0)", M, ints())
record("np.roll(x, 2, 0), np.tile(x, 2), np.repeat(x, 2, 1), np.pad(x, 1)", real(0, 3))
record("np.tile(x, 2), np.tile(x, (2, 1, 3)), np.repeat(x, 2), x.repeat(x.shape[0], 1)", M)
record(
    "np.repeat(x, [1, 0, 2], 0), np.resize(x, (5, 3)), np.tile(y, 2), np.repeat(y, 3)", M, real()
)
record("np.repeat(x, y, 1)", M, ints(4), traced=False)
record("np.meshgrid(x, y), np.meshgrid(x, y, x, indexing='ij', sparse=True)", real(3), ints(2))
WINDOWS = "w = np.lib.stride_tricks.sliding_window_view; "
record(WINDOWS + "w(x, (2, 3)), w(x, 2, 1).sum(-1)", M)
record(WINDOWS + "v = w(x, 10); x[3] = 0; v", real(12))
PADS = "constant edge reflect symmetric wrap linear_ramp mean median maximum minimum"
each("np.pad(x, 1, 'FUNCTION'), np.pad(x, ((0, 7), (5, 2)), 'FUNCTION')", PADS, M)
each("np.pad(x, (2, 1), 'FUNCTION')", "linear_ramp mean reflect", ints(1, 4, high=9))
record(
    "np.pad(x, [(1,), (2,)], constant_values=(y, 3)), np.pad(x, 1, 'mean', stat_length=2)",
    M,
    real(),
)

record(
    "np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(x, -1, (2, 0)), np.rollaxis(x, 2, 1)", CUBE
)
record(
    "np.atleast_3d(x), np.dstack([x, x]), np.dstack([y, y]), np.block([[x, x], [y, y]])", M, real(4)
)
record("np.hsplit(x, 3), np.vsplit(x, [1]), np.dsplit(x, 2), np.hsplit(x[0, 0], 2)", CUBE)
record("np.delete(x, 1, 0), np.delete(x, y, 1), np.delete(x, -1)", M, ints())
record(
    "np.delete(x, [0, 2], 1), np.delete(x, slice(1, None, 2)), np.delete(x, [], 0)", M, named=False
)
record(
    "np.insert(x, 1, y, 0), np.insert(x, [0, 3, 3], 7, 1), np.insert(x, 4, y[:3], 1)",
    M,
    real(4),
    named=False,
)
record("np.r_[0, x, 1:3, x[0]], np.c_[x, x * 2, np.ones(x.shape[0])]", real(3), plain=True)
record("i, j = np.mgrid[:3, :2] * 1.0; i[0] = x[0]; i + j", real(3), plain=True)
record("x.reshape(-1, x.shape[0], order='F'), x.ravel('F'), x.flatten('F'), x.copy('F')", M)
record("x.reshape(-1, copy=True)[0] = 1; x.T.reshape(-1, order='F')[1] = 2; x", M)
record("np.asfortranarray(x), np.geomspace(x[0, 0] ** 2, 9, 4)", M, plain=True)
record("np.apply_along_axis(lambda v: np.outer(v, v[:2]), 1, x)", CUBE, named=False)

record("np.put(x, y, z); x.put(y * 9, 1, 'wrap'); x", M, ints(5, low=-4, high=9), real(2))
record("np.putmask(x, x > 0, y); np.place(x, x < 0, y); x", M, real(5))
record("np.put_along_axis(x, y, z, 1); x", M, ints(3, 2), real(3, 1))
record("np.fill_diagonal(x, y); np.fill_diagonal(z, 0, True); x, z", M, real(2), real(7, 2))
record("x.flat[::5] += y; x.flat[1:4] = [1, 2]; x, x.flat[3], x.flat[[1, 2]]", M, real())
record("x.real = y; x.imag = x.imag * 2; x", cplx(3), real(3))
record("x.sort(0); y.partition(1); x, y[1], x.argsort(), x[:, 0].searchsorted(y[1])", M, real(3))
record("np.select([x < -1, x < 1], [0, y], x * x), np.choose(z, [x, y, 5])", M, real(4), ints(3, 1))
record("np.piecewise(x, [x < -1, x > 1], [np.sin, 2, lambda v: v * v]), x.compress([0, 1], 0)", M)
record(
    "at = np.unravel_index(x.argmax(), x.shape); at, np.ravel_multi_index(at, x.shape, order='F')",
    M,
)
record("x[np.ix_(y, y)], np.nan_to_num(np.where(z, np.nan, x), False)", M, ints(2), bools(4))
