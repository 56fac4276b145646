"""Find the operators whose ONNX form may do for an export, but cannot stand in for PyTorch's."""

import ctypes

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from emery.formats.pytorch import arguments_of, operators_of
from emery.pytorch.captured_graph import UnsupportedGraphError

_REASONS = {
    "aten::_assert_async": "it has an assertion on its data, which ONNX drops",
    "aten::as_strided": "it reads memory by `as_strided`, and ONNX has no strides",
}
_AVERAGES = "aten::mean", "aten::var", "aten::std", "aten::var_mean", "aten::std_mean"
_RANDOM = "it draws from PyTorch's random numbers, as a module in training mode does"
# An operator that may be random is not if one of these arguments is false or 0.
_RANDOMNESS_SWITCHES = "train", "training", "dropout", "dropout_p"


def check_operators(program: torch.export.ExportedProgram) -> None:
    """Raise `UnsupportedGraphError` if the program or a subgraph has such an operator."""
    for node in operators_of(program):
        if reason := _RANDOM if _is_random(node) else _REASONS.get(node.target._schema.name):
            raise UnsupportedGraphError(reason)
        if node.target._schema.name in _AVERAGES and _is_empty(node.args[0]):
            raise UnsupportedGraphError("it averages an empty tensor, which gives 0 in ONNX")


def check_f64_constants(program: torch.export.ExportedProgram) -> None:
    """Raise `UnsupportedGraphError` if rounding Python's floats to f32 would change a result."""
    for node in operators_of(program):
        results = tree_leaves(node.meta.get("val"))
        if any(getattr(result, "dtype", None) == torch.float64 for result in results):
            for number in tree_leaves(arguments_of(node)):
                if isinstance(number, float) and abs(ctypes.c_float(number).value - number) > 0:
                    raise UnsupportedGraphError("ONNX would round its f64 constants to f32")


def _is_empty(node: fx.Node) -> bool:
    """Dynamo gives a size of 0 a graph of its own, so it is never symbolic."""
    return any(isinstance(size, int) and size == 0 for size in node.meta["val"].shape)


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    given = arguments_of(node)
    has_no_dropout = "dropout" in node.target._schema.name and given.get("p") == 0
    return not has_no_dropout and all(given.get(name) != 0 for name in _RANDOMNESS_SWITCHES)
