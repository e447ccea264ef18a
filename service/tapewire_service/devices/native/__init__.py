"""The CPU device's C side: building kernels, and running them and BLAS on a pool of threads."""
