"""Generators of an exported library's own code: all between the C caller and the executor."""
