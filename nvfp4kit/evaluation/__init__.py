"""Scores, sizes and timings of packed models."""
