"""Menoh's interface: graphs built in code, and models with fixed, named buffers."""
