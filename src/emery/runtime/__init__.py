"""Runs plans: the native executor and its thread pool, memory, and the NumPy interpreter."""
