"""Find the operators that the exporter converts, but to something that PyTorch would not do."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from emery.pytorch.captured_graph import UnsupportedGraphError

_REASONS = {
    "aten::_assert_async": "it has an assertion on its data, which ONNX drops",
    "aten::as_strided": "it reads memory by `as_strided`, and ONNX has no strides",
    "aten::logcumsumexp": "the ONNX form of `logcumsumexp` underflows",
}
# The exporter ignores these arguments, which is right only if they are None, false or 0.
_IGNORED_ARGUMENTS = {
    "aten::allclose": "equal_nan",
    "aten::avg_pool2d": "divisor_override",
    "aten::avg_pool3d": "divisor_override",
    "aten::cross_entropy_loss": "label_smoothing",
}
_RANDOM = "it draws from PyTorch's random numbers, as a module in training mode does"
# An operator that may be random is not if one of these arguments is false or 0.
_RANDOMNESS_SWITCHES = "train", "training", "dropout", "dropout_p"


def check_operators(program: torch.export.ExportedProgram) -> None:
    """Raise `UnsupportedGraphError` if the program or a subgraph has such an operator."""
    for node in _operators(program):
        if reason := _reason(node):
            raise UnsupportedGraphError(reason)


def check_f64_constants(program: torch.export.ExportedProgram) -> None:
    """Raise `UnsupportedGraphError` if rounding Python's floats to f32 would change a result."""
    for node in _operators(program):
        results = tree_leaves(node.meta.get("val"))
        if any(getattr(result, "dtype", None) == torch.float64 for result in results):
            for number in tree_leaves(_arguments(node)):
                if isinstance(number, float) and abs(ctypes.c_float(number).value - number) > 0:
                    raise UnsupportedGraphError("ONNX would round its f64 constants to f32")


def _operators(program: torch.export.ExportedProgram) -> Iterator[fx.Node]:
    for module in program.graph_module.modules():
        yield from (n for n in module.graph.nodes if isinstance(n.target, torch._ops.OpOverload))


def _arguments(node: fx.Node) -> dict[str, Any]:
    defaults = {item.name: item.default_value for item in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _reason(node: fx.Node) -> str | None:
    schema, given = node.target._schema, _arguments(node)
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        switches = (
            (*_RANDOMNESS_SWITCHES, "p") if "dropout" in schema.name else _RANDOMNESS_SWITCHES
        )
        if all(given.get(name) != 0 for name in switches):
            return _RANDOM
    if (name := _IGNORED_ARGUMENTS.get(schema.name)) and given[name]:
        return f"the ONNX exporter ignores `{name}`"
    return _REASONS.get(schema.name)
