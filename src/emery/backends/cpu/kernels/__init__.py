"""Kernel generators. Each takes a frozen spec of sizes and strides, never a graph node."""
