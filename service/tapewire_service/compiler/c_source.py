"""A kernel as C: nested loops, with an innermost one that the C compiler vectorizes."""

from __future__ import annotations

from tapewire_service.compiler import expressions, vector_math
from tapewire_service.compiler.expressions import stored_type
from tapewire_service.compiler.kernel import Kernel

# The arguments are the ndarray objects themselves: asking Python for an array's address would
# cost more than a small kernel does. NumPy's ABI puts the address right after the object header.
PRELUDE = f"""
#include <math.h>
#define TW_FN static inline __attribute__((always_inline))
#define TW_DATA(array) (*(void **)((char *)(array) + {object.__basicsize__}))
{expressions.HELPERS}
{vector_math.SOURCE}
"""


def function(kernel: Kernel, name: str) -> str:
    """The kernel's definition, to follow `PRELUDE`."""
    dtypes, outer = kernel.dtypes(), range(kernel.rank - 1)
    count = 1 + len(kernel.loads) + len(kernel.stores)
    setup = ["const i64 *restrict p = TW_DATA(a0);", f"const i64 n = p[{kernel.rank - 1}];"]
    row: list[str] = []
    element: list[str] = []
    for i, (dtype, inner) in enumerate(kernel.loads):
        at, type_ = kernel.offset_at(i), stored_type(dtype)
        start = " + ".join([f"p[{at}]", *(f"i{axis} * p[{at + 1 + axis}]" for axis in outer)])
        row.append(f"const {type_} *in{i} = (const {type_} *)TW_DATA(a{1 + i}) + ({start});")
        if inner == "fixed":
            row.append(expressions.load(i, dtype, f"*in{i}"))
        else:
            step = "" if inner == "dense" else f" * p[{at + kernel.rank}]"
            element.append(expressions.load(i, dtype, f"in{i}[j{step}]"))
    for i, number in enumerate(kernel.stores):
        setup.append(
            f"{stored_type(dtypes[number])} *out{i} = TW_DATA(a{count - len(kernel.stores) + i});"
        )
    return "\n".join(
        [
            f"void {name}({', '.join(f'void *a{i}' for i in range(count))}) {{",
            *setup,
            *expressions.scalars(kernel),
            *(f"for (i64 i{axis} = 0; i{axis} < p[{axis}]; i{axis}++)" for axis in outer),
            "{",
            *row,
            "#pragma omp simd",
            "for (i64 j = 0; j < n; j++) {",
            *element,
            *expressions.body(kernel, "j"),
            "}",
            *(f"out{i} += n;" for i in range(len(kernel.stores))),
            "}}\n",
        ]
    )
