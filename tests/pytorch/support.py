"""Compare compiled functions with eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves


def on_emery(function, **keywords):
    return torch.compile(function, backend="emery", **keywords)


def assert_same(actual, expected, tolerance=1e-5):
    """Tensors must be close, with the same dtypes and strides. Anything else must be equal."""
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)
            assert _strides(found) == _strides(wanted) or not wanted.numel()
        else:
            assert (found, type(found)) == (wanted, type(wanted))


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check_calls(function, *calls, tolerance=1e-5, **keywords):
    """Compile a function, and compare it with the original on each tuple of arguments."""
    compiled = on_emery(function, **keywords)
    for arguments in calls:
        assert_same(compiled(*arguments), function(*arguments), tolerance)
    return compiled
