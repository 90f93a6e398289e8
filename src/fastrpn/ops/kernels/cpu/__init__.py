"""Numba kernels. They are compiled on first use and cached on disk."""
