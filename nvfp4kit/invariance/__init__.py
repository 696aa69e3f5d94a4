"""Batch invariance for whole models: the mode, the modules that are swapped in, and the limits."""
