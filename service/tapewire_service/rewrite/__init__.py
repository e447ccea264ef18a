"""Rewrites that keep a graph's values and gradients, for the compiler and autodiff alike."""
