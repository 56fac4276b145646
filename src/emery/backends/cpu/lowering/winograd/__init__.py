"""Winograd convolution: when to use it, and its steps."""

from emery.backends.cpu.lowering.winograd.choice import choose_transforms
from emery.backends.cpu.lowering.winograd.steps import lower

__all__ = ["choose_transforms", "lower"]
