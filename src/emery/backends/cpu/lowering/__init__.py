"""Lowerings, which turn each operator into views and kernels. One without any runs in NumPy."""

from emery.backends.cpu.lowering import (  # noqa: F401  (importing a family fills the table)
    block_quantized,
    convolution,
    indexing,
    matmul,
    movement,
    recurrence,
    reduction,
    tree_ensemble,
)
from emery.backends.cpu.lowering.registry import Lowering, lowering_of

__all__ = ["Lowering", "lowering_of"]
