"""Passes for attention in decoders."""
