"""Generators of the code that stands between a C caller and the executor."""
