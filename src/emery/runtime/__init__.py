"""Runs executables. It imports nothing of the compiler, so a compiled model starts at once."""
