"""Passes for decoders: the in-place KV cache, GQA, RoPE, masks and last-position outputs."""
