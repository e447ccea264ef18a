"""NumPy's functions lowered to the IR's ops, one file a family. Importing this fills the table.

A lowering always runs inside a trace. Its operands may be tensors, host arrays or Python numbers.
"""

from tapewire.ops import (
    creation,
    indexing,
    joining,
    mutation,
    products,
    reductions,
    shapes,
    ufuncs,
)

__all__ = [
    "creation",
    "indexing",
    "joining",
    "mutation",
    "products",
    "reductions",
    "shapes",
    "ufuncs",
]
