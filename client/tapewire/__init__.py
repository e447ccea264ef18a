"""Write plain NumPy here; run it, with gradients, on a server somewhere else.

The names in `__all__` are the public API. The submodules, except `tree`, `random` and `bridges`,
are private.
"""

from tapewire import namespace as _namespace  # noqa: F401  (it enters the dispatch table)
from tapewire import random, tree
from tapewire.checkpoints import load, restore, save
from tapewire.control import cond, scan, while_loop
from tapewire.core.context import device
from tapewire.core.reading import numpy, wait
from tapewire.core.specs import TensorSpec
from tapewire.core.tensor import Tensor
from tapewire.debugging import check_numerics, print
from tapewire.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    FeedClosed,
    InvalidArgument,
    NotFound,
    NumericsError,
    ResourceExhausted,
    SessionLost,
    TraceError,
    Unauthenticated,
    Unavailable,
)
from tapewire.exports import export
from tapewire.feed import Feed
from tapewire.ops.creation import asarray
from tapewire.ops.indexing import dynamic_slice
from tapewire.parallel import ParallelDevice, all_gather, all_reduce
from tapewire.profiling import profile
from tapewire.remote.session import Session, connect
from tapewire.tape import GradientTape, grad, stop_gradient, value_and_grad, vjp
from tapewire.tracing import checkpoint, custom_gradient, function
from tapewire.variable import Variable

__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "Error",
    "Feed",
    "FeedClosed",
    "GradientTape",
    "InvalidArgument",
    "NotFound",
    "NumericsError",
    "ParallelDevice",
    "ResourceExhausted",
    "Session",
    "SessionLost",
    "Tensor",
    "TensorSpec",
    "TraceError",
    "Unauthenticated",
    "Unavailable",
    "Variable",
    "all_gather",
    "all_reduce",
    "asarray",
    "check_numerics",
    "checkpoint",
    "cond",
    "connect",
    "custom_gradient",
    "device",
    "dynamic_slice",
    "export",
    "function",
    "grad",
    "load",
    "numpy",
    "print",
    "profile",
    "random",
    "restore",
    "save",
    "scan",
    "stop_gradient",
    "tree",
    "value_and_grad",
    "vjp",
    "wait",
    "while_loop",
]
