"""Passes that choose the memory layout (NHWC) and move elementwise operators across views."""
