"""Checks on a packed model: its quality and its invariance."""
