"""Timings of kernels, layers and whole models, each beside torch in the same run."""
