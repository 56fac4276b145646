"""Passes that count loops, pack sequences into tensors, and turn loops into reductions."""
