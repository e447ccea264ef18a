"""Running a CUDA kernel's own source on the host, one thread after another."""

import ctypes
import hashlib
import os
import re
import subprocess

_SHIM = """
#include <math.h>
#define __device__
#define __global__ static
#define __forceinline__ inline
static __thread struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
"""
_LAUNCH = """
void launch(unsigned blocks, unsigned threads, void **a) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;)  /* backwards: nothing may rely on an order */
        for (threadIdx.x = threads; threadIdx.x--;) %s(%s);
}
"""


def build(source, name, cache):
    count = re.search(rf"{name}\((.*?)\)", source)[1].count(",") + 1
    launch = _LAUNCH % (name, ", ".join(f"a[{i}]" for i in range(count)))
    text = _SHIM + source.replace('extern "C"', "") + launch
    path = cache / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not path.exists():
        scratch = f"{path}.{os.getpid()}"
        flags = ["-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-Werror", "-o", scratch, "-lm"]
        subprocess.run(["cc", "-x", "c", "-", *flags], input=text, text=True, check=True)
        os.replace(scratch, path)
    library = ctypes.CDLL(str(path))

    def run(blocks, threads, arrays):
        assert len(arrays) == count
        library.launch(blocks, threads, (ctypes.c_void_p * count)(*[x.ctypes.data for x in arrays]))

    return run
