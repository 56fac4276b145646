"""Passes that fold constants, decompose and recognize operators, and remove redundant work."""
