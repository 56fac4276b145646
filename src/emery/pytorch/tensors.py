"""Pass tensors between PyTorch and NumPy without copying them."""

from collections.abc import Sequence

import numpy as np
import torch

from emery.base import host
from emery.base.dtypes import dtype_named

DTYPES = {
    torch.bool: dtype_named("bool"),
    torch.bfloat16: dtype_named("bf16"),
    **{getattr(torch, f"float{bits}"): dtype_named(f"f{bits}") for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): dtype_named(f"i{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): dtype_named(f"u{bits}") for bits in (8, 16, 32, 64)},
}

# The axes from outermost to innermost in memory, or None if that is their own order.
AxisOrder = tuple[int, ...] | None


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> AxisOrder:
    """The order of a tensor's axes in memory. Those that take no room there keep their places."""
    places = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moved = dict(zip(places, sorted(places, key=lambda axis: -strides[axis]), strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(len(shape)))
    return None if order == tuple(sorted(order)) else order


def to_memory_order(tensor: torch.Tensor, order: AxisOrder) -> torch.Tensor:
    return tensor.permute(order) if order else tensor


def from_memory_order(tensor: torch.Tensor, order: AxisOrder) -> torch.Tensor:
    return tensor.permute([order.index(axis) for axis in range(len(order))]) if order else tensor


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view of a contiguous tensor, which the caller must keep alive.

    `Tensor.numpy` refuses bf16, and leaves the tensor unable to be resized for good.
    """
    memory = host.memory_at(tensor.data_ptr(), tensor.nbytes)
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], memory)


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes over an array's memory."""
    if dtype is torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array)
