"""`tw.function`: tracing a Python function once, and calling its def from then on."""

from tapewire.tracing.differentiable import checkpoint, custom_gradient
from tapewire.tracing.function import function

__all__ = ["checkpoint", "custom_gradient", "function"]
