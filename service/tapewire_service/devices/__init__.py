"""Where arrays live and plans run. Devices differ only in memory and in launching kernels."""
