"""Runs plans: the native executor and its threads, memory, and the NumPy interpreter."""
