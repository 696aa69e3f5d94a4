"""Ways to round a model that learn from text."""
