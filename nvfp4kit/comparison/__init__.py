"""Converts and scores several recipes of one model, and reports on them."""
