"""Running a CUDA kernel's own source on the host, one thread after another.

A kernel with barriers runs its threads as coroutines, and they must all reach each barrier.
"""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import threading

_SHIM = """
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>
#define __device__
#define __global__ static
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static __thread
static __thread struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
static __thread ucontext_t scheduler, *fibers;
static __thread void **a;
static __thread unsigned waiting;
static void __syncthreads(void) { waiting++, swapcontext(&fibers[threadIdx.x], &scheduler); }
"""
_LAUNCH = """
static void thread(void) { %s(%s); }

static int run_block(char *stacks) {
    for (unsigned i = 0; i < blockDim.x; i++) {
        fibers[i].uc_stack = (stack_t){.ss_sp = stacks + i * 32768, .ss_size = 32768};
        fibers[i].uc_link = &scheduler;
        makecontext(&fibers[i], thread, 0);
    }
    for (unsigned round = 0; round == 0 || waiting == blockDim.x; round++) {
        waiting = 0;
        for (unsigned i = 0; i < blockDim.x; i++) {  /* either way, to show a missing barrier */
            threadIdx.x = (round + blockIdx.x) %% 2 ? i : blockDim.x - 1 - i;
            swapcontext(&scheduler, &fibers[threadIdx.x]);
        }
    }
    return waiting;
}

int launch(unsigned blocks, unsigned threads, void **arguments, int has_barriers) {
    gridDim.x = blocks, blockDim.x = threads, a = arguments;
    char *stacks = malloc(has_barriers * threads * 32768);
    fibers = malloc(has_barriers * threads * sizeof *fibers);
    for (unsigned i = 0; i < has_barriers * threads; i++) getcontext(&fibers[i]);
    int stranded = 0;
    for (blockIdx.x = blocks; blockIdx.x--;)  /* backwards: nothing may rely on an order */
        if (has_barriers) stranded += run_block(stacks);
        else for (threadIdx.x = threads; threadIdx.x--;) thread();
    free(stacks), free(fibers);
    return stranded;
}
"""


def build(source, name, cache):
    count = re.search(rf"{name}\((.*?)\)", source)[1].count(",") + 1
    launch = _LAUNCH % (name, ", ".join(f"a[{i}]" for i in range(count)))
    text = _SHIM + source.replace('extern "C"', "") + launch
    path = cache / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not path.exists():
        scratch = f"{path}.{threading.get_native_id()}"
        flags = ["-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-Werror", "-o", scratch, "-lm"]
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, "-x", "c", "-", *flags], input=text, text=True, check=True)
        os.replace(scratch, path)
    library = ctypes.CDLL(str(path))

    def run(blocks, threads, arrays):
        assert len(arrays) == count
        pointers = (ctypes.c_void_p * count)(*[x.ctypes.data for x in arrays])
        stranded = library.launch(blocks, threads, pointers, "__syncthreads" in source)
        assert not stranded, "some threads left the kernel while others waited at a barrier"

    return run
