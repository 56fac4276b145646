"""Errors, dtypes, symbolic sizes and window geometry: what every other layer speaks in."""
