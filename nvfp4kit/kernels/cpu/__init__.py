"""Numba bodies of the kernels, imported when a CPU tensor first needs them."""
