"""A remote function as a differentiable one of `bridges.torch` or `bridges.jax`.

Importing one of those imports its framework, which Tapewire does not install.
"""
