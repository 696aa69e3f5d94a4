"""Triton and Gluon bodies of the kernels, imported when a CUDA tensor first needs them."""
