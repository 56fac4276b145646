"""Kernel generators. Each is a frozen spec of sizes and strides, and never sees a graph node.

A spec's docstring lists its operands, which its generator declares and unpacks in that order.
"""
