"""Records of `numpy.fft`."""

from tests.support.records.base import CUBE, M, bools, cplx, each, ints, real, record

NORMS = "for norm in (None, 'ortho', 'forward')"
each(f"[np.fft.FUNCTION(x, norm=norm) {NORMS}]", "fft ifft irfft hfft", cplx(2, 5))
each(f"[np.fft.FUNCTION(x, norm=norm) {NORMS}]", "rfft ihfft", real(2, 5))
each("[np.fft.FUNCTION(x, n, 0) for n in (1, 3, 4, 9)]", "fft ifft rfft ihfft", real(4, 2))
each("[np.fft.FUNCTION(x, n, 0) for n in (1, 3, 4, 9, 10)]", "irfft hfft", cplx(4, 2))
each("np.fft.FUNCTION(x)", "fft2 ifft2 irfft2 fftn ifftn irfftn", cplx(2, 3, 4))
each("np.fft.FUNCTION(x)", "rfft2 rfftn fftn", CUBE)
each("np.fft.FUNCTION(x, (5, -1), (2, 0), 'ortho')", "fftn ifft2 rfftn irfftn", CUBE)
record("np.fft.fftn(x, axes=(1, 1)), np.fft.rfftn(x, axes=(1, 1)), np.fft.fftn(x, axes=())", M)
record("np.fft.irfft(np.fft.rfft(x) ** 2, len(x.T)) + x", real(2, 5), named=False)
record("np.fft.irfft(np.fft.rfft(x), x.shape[1]) + x, np.fft.irfft(x)", real(2, 6))
record("np.fft.fft(x), np.fft.rfft(y), np.fft.irfft(x)", ints(4, dtype="int8"), bools(5))
record("np.fft.fft(x), np.fft.rfft(x), np.fft.irfft(x), np.fft.fft(x, 2, 0)", real(0, 4))
record("np.fft.irfft(x, 4), np.fft.ifft(x)", cplx(1))
each("[np.fft.FUNCTION(x, at) for at in (None, 0, (-1,), (0, 0))]", "fftshift ifftshift", M)
record("np.fft.fftshift(x), np.fft.ifftshift(y)", ints(5), real(0, 1))
record("np.fft.fftfreq(x.shape[0]), np.fft.rfftfreq(x.shape[0], x[0])", real(5), plain=True)
