"""Builds a transformers model from a checkpoint."""
