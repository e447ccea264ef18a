"""Gradients. The rules are the server's; this only says what to differentiate."""

from tapewire.tape.gradient_tape import GradientTape
from tapewire.tape.transforms import grad, stop_gradient, value_and_grad, vjp

__all__ = ["GradientTape", "grad", "stop_gradient", "value_and_grad", "vjp"]
