"""One library call for each op: CuPy on a card, else NumPy. Neither has gradients."""

import numpy as np

from benchmarks.device.workloads import Module

try:
    import cupy
except ImportError:
    cupy = None
_library = cupy if cupy and cupy.is_available() else np


class Contender:
    xp = Module(_library)
    put, get = map(staticmethod, (_library.asarray, getattr(_library, "asnumpy", np.asarray)))

    def wait(self, results):
        float(results[0].ravel()[0])

    def compile(self, f):
        return f
