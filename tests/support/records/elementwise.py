"""Records of complex numbers, SciPy's ufuncs, and the ufuncs' options."""

from tests.support.records.base import M, bools, cplx, each, ints, positive, real, record

Z = cplx(3, 4)
each("np.FUNCTION(x)", "exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal negative", Z)
each("np.FUNCTION(x)", "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", Z)
each("np.FUNCTION(x)", "absolute sign rint conjugate isnan isinf isfinite nan_to_num", Z)
each("np.FUNCTION(x)", "real imag angle isreal iscomplex isrealobj iscomplexobj", Z)
each("np.FUNCTION(x)", "real imag angle isreal iscomplexobj", M)
each(
    "np.FUNCTION(x, y)", "add subtract multiply divide power maximum minimum less equal", Z, cplx(4)
)
each("np.FUNCTION(x, axis=0)", "sum prod mean cumsum", Z)
record("x * y + 1j, x.real * x.imag, x.conj() ** 2, np.where(y > 0, x, y), x.astype(bool)", Z, M)
record("x @ x.T, x.conj().T @ y, x[z, 1:], np.concatenate([x, y])", Z, M, ints(5))
record("np.exp(1j * x)", M, halves=False)

each("special.FUNCTION(x)", "erf erfc expit log_expit ndtr", M, halves=False)
record(
    "special.gammaln(x), special.gammaln(-y)", positive(5), real(3, low=1.2, high=1.8), halves=False
)
record("special.logit(x)", real(9, low=0.1, high=0.9), halves=False)
record(
    "special.xlogy(x, y), special.xlog1py(x, y), special.xlogy(0, 0 * y)",
    M,
    positive(4),
    halves=False,
)
record("special.erf(x)", ints(4))

record("np.logaddexp2(x, y), np.modf(x), np.ldexp(x, z)", M, real(4), ints(4, low=-3))
record("np.nextafter(x, y) - x, np.nextafter(0 * x, y)", M, real(4), smooth=False)
record("np.divide(y, x, out=x, where=z); x", positive(3, 4), real(4), bools(3, 1))
