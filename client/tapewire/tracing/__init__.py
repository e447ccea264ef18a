"""`tw.function`: tracing a Python function once, and calling its def from then on."""

from tapewire.tracing.function import Function, TracedFunction, function

__all__ = ["Function", "TracedFunction", "function"]
