"""Runs packed models: their modules, loading, invariance and generation."""
