"""A kernel as CUDA: neighbouring threads take neighbouring elements, in a grid-stride loop."""

from __future__ import annotations

from tapewire_service.compiler import expressions
from tapewire_service.compiler.expressions import stored_type
from tapewire_service.compiler.kernel import Kernel

NAME = "tapewire_fused"
OPTIONS = ("--std=c++17", "--fmad=false")  # NumPy rounds a product before it adds

_PRELUDE = "\n".join(
    [
        "#define TW_FN static __device__ __forceinline__",
        *(f"#define tw_{op}{f} {op}{f}" for op in ("exp", "log", "tanh") for f in ("", "f")),
        expressions.HELPERS,
    ]
)


def source(kernel: Kernel) -> str:
    """A whole translation unit, which defines `NAME`."""
    dtypes, axes = kernel.dtypes(), range(kernel.rank)
    arguments = [
        "const i64 *__restrict__ p",
        *(f"const {stored_type(x.dtype)} *__restrict__ in{i}" for i, x in enumerate(kernel.loads)),
        *(f"{stored_type(dtypes[n])} *__restrict__ out{i}" for i, n in enumerate(kernel.stores)),
    ]
    position = ["i64 i0 = j;"]
    for axis in reversed(axes[1:]):
        position.append(f"const i64 i{axis} = i0 % p[{axis}]; i0 /= p[{axis}];")
    for i, load in enumerate(kernel.loads):
        at = kernel.offset_at(i)
        index = " + ".join([f"p[{at}]", *(f"i{axis} * p[{at + 1 + axis}]" for axis in axes)])
        position.append(expressions.load(i, load.dtype, f"in{i}[{index}]"))
    return "\n".join(
        [
            _PRELUDE,
            f'extern "C" __global__ void {NAME}({", ".join(arguments)}) {{',
            f"const i64 n = {' * '.join(f'p[{axis}]' for axis in axes)};",
            "const i64 stride = (i64)gridDim.x * blockDim.x;",
            *expressions.scalars(kernel),
            "for (i64 j = (i64)blockIdx.x * blockDim.x + threadIdx.x; j < n; j += stride) {",
            *position,
            *expressions.body(kernel, "j"),
            "}}\n",
        ]
    )
