"""Records of arrays made from sizes. With named dims, these reach their lowerings."""

from tests.support.records.base import M, ints, real, record

record("np.zeros(x.shape) * x, np.ones(x.shape[0], int), np.empty(x.shape).size * x", M, plain=True)
record("np.full(x.shape, y), np.full(2, y, np.float32) * 0", M, real(), plain=True)
record("n, m = x.shape; np.eye(n, m, 1) * x, np.identity(m), np.tri(n, m, -1, bool)", M, plain=True)
record(
    "n = x.shape[0]; np.arange(n), np.arange(1, n, 2), np.arange(n, -3, -2), np.arange(9, n)",
    real(5),
    plain=True,
)
record("np.arange(x.shape[0], 0, -1, dtype='float32'), np.arange(0, 9, x.shape[0])", M, plain=True)
record("np.linspace(x, y, x.shape[0], axis=1), np.linspace(0, y, 5, False, True)", real(3), real())
record(
    "np.linspace(x, 9, 1), np.linspace(x, 9, 0), np.linspace(y, 9, 4, dtype=int)", real(), ints()
)
record("np.logspace(x, 1, 4), np.logspace(0, x, 3, base=2)", real())
record("np.indices(x.shape), np.indices(x.shape, 'int8', True)", M, plain=True)
record("np.fromfunction(lambda i, j: i * j * x[0, 0], x.shape)", M, plain=True)
record("np.array([[x[0], 1], [x[2], x[1]]]), np.array(x, ndmin=2)", real(3), plain=True)
record("a, b = np.asarray(x), np.array(x); a[0] = 1; x, b, np.asanyarray(x)", M, plain=True)
record("np.ascontiguousarray(x.T), np.asarray(x, int)", M, plain=True)
