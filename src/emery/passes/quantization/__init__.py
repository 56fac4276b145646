"""Passes that run quantized graphs in int8, keep low-precision weights, and apply `precision`."""
