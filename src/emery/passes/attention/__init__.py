"""Passes for attention in decoders: the KV cache, GQA, rotary embedding and masks."""
