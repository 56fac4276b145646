"""Take a model from PyTorch, through PyTorch's own ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript  # noqa: F401  The exporter needs it, and would only say so much later.
import torch
from onnx_ir.passes.common import OutputFixPass

from emery.base.dtypes import U8
from emery.base.errors import ModelError, UnsupportedOperatorError, list_names
from emery.formats.in_memory import InMemoryOnnx

_MAX_REASON_LENGTH = 300
# The exporter ignores these arguments, which is right only if they are None, false or 0.
_IGNORED_ARGUMENTS = {
    "aten::allclose": "equal_nan",
    "aten::avg_pool2d": "divisor_override",
    "aten::avg_pool3d": "divisor_override",
    "aten::cross_entropy_loss": "label_smoothing",
}


def read_program(program: torch.export.ExportedProgram | torch.onnx.ONNXProgram) -> InMemoryOnnx:
    """The ONNX form of a program, which shares its weights' memory."""
    if isinstance(program, torch.onnx.ONNXProgram):
        return serialize(program.model, "the ONNXProgram", {})
    converted = convert_to_onnx(program)
    signature = converted.exported_program.graph_signature
    if mutated := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise ModelError(
            f"the program changes its own {list_names(mutated)}, which ONNX cannot express; "
            "call `eval()` before exporting, or make that state an input and an output"
        )
    converted.rename_axes(_axis_names(program))
    return serialize(converted.model, "the ExportedProgram", {})


def convert_to_onnx(program: torch.export.ExportedProgram) -> torch.onnx.ONNXProgram:
    """Run the exporter, without its optimizer: Emery's passes do that work sooner."""
    for node in operators_of(program):
        if fault := _exporter_fault(node):
            raise UnsupportedOperatorError(f"PyTorch's exporter {fault} of `{node.target}`")
    try:
        with quietly():
            converted = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise UnsupportedOperatorError(
            f"PyTorch cannot convert the program to ONNX: {first_cause(error)}"
        ) from error
    OutputFixPass()(converted.model)  # Gives each output a name of its own.
    return converted


def _exporter_fault(node: torch.fx.Node) -> str | None:
    """What the exporter would silently get wrong about an operator, if anything."""
    operator, given = node.target._schema.name, arguments_of(node)
    if (name := _IGNORED_ARGUMENTS.get(operator)) and given[name]:
        return f"ignores the argument `{name}`"
    if operator.startswith("aten::scatter_reduce") and given["reduce"] == "mean":
        return "cannot take the mean"
    return "loses the small terms" if operator == "aten::logcumsumexp" else None


def operators_of(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    """The nodes that call an operator, including those of subgraphs."""
    for module in program.graph_module.modules():
        yield from (n for n in module.graph.nodes if isinstance(n.target, torch._ops.OpOverload))


def arguments_of(node: torch.fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults."""
    defaults = {item.name: item.default_value for item in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def serialize(model: ir.Model, label: str, bound: Mapping[str, memoryview]) -> InMemoryOnnx:
    """Serialize a model except for its weights, so that they are not copied and may exceed 2 GB.

    The inputs in `bound` become initializers with these bytes. `model` is left as it is.
    """
    model, external_data = model.clone(), dict[str, memoryview]()
    locations: dict[tuple[int, int], str] = {}  # By address and size, for tied weights.

    def refer_to(value: ir.Value, described: Any, data: memoryview) -> None:
        place = np.frombuffer(data, U8).ctypes.data, len(data)
        external_data[location := locations.setdefault(place, str(len(locations)))] = data
        value.const_value = ir.ExternalTensor(
            location, 0, len(data), described.dtype, shape=described.shape, name=value.name
        )

    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is None or tensor.dtype != ir.DataType.STRING:
                refer_to(value, tensor, _bytes_of(value.name, tensor))
    for value in [value for value in model.graph.inputs if value.name in bound]:
        model.graph.inputs.remove(value)
        refer_to(value, value, bound[value.name])
        model.graph.register_initializer(value)
    return InMemoryOnnx(label, ir.to_proto(model).SerializeToString(), external_data)


def _bytes_of(name: str, tensor: Any) -> memoryview:
    raw = getattr(tensor, "raw", None)
    if tensor is None or (
        isinstance(raw, torch.Tensor) and raw.untyped_storage().device.type == "meta"
    ):
        raise ModelError(f"the weight {name!r} has no data; export a module with real weights")
    if tensor.dtype.bitwidth < 8:  # NumPy holds these unpacked.
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(U8).data


def _axis_names(program: torch.export.ExportedProgram) -> dict[str, str]:
    """The name of the `Dim` behind each symbol, such as `batch` for `s31`, where it has one."""
    names = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                environment = size.node.shape_env
                for source in environment.var_to_sources.get(size.node.expr, ()):
                    if name := environment.source_name_to_debug_name.get(source.name):
                        names[str(size)] = name
    return names


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the exporter's remarks on its own internals and on packages that are not installed."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def first_cause(error: BaseException) -> str:
    """One line on the error that began a chain. PyTorch's outer ones are pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:_MAX_REASON_LENGTH]
