"""NVIDIA cards, through CuPy."""
