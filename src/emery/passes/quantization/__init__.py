"""Passes that run quantized graphs in int8, keep weights narrow, and apply `precision`."""
