"""Errors, dtypes and symbolic sizes: what every other layer speaks in."""
