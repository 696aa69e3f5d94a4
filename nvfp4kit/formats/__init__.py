"""The quantized tensor types, and the grids that they round to."""
