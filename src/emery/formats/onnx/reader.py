"""Read an ONNX file. The shapes that it declares for outputs and intermediates are never used."""

from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from google.protobuf.message import DecodeError

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.diagnosis import what_is_wrong
from emery.formats.files import MappedFiles
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.source import DEFAULT_DOMAINS, OnnxSource, SourceNode
from emery.formats.onnx.tensors import Fetch, TensorReader, element_type
from emery.formats.onnx.wire import parse_model
from emery.formats.source import Declaration
from emery.ir.builder import blame


def read_onnx(stored: Path | bytes, fetch: Fetch | None = None) -> OnnxSource:
    files = MappedFiles()
    path = stored if isinstance(stored, Path) else None
    contents = files.read(stored) if isinstance(stored, Path) else memoryview(stored)
    model, payloads = _parse(contents, repr(str(path)) if path else "the data")
    graph, tensors = model.graph, TensorReader(files, path, fetch)
    pairs = zip(graph.initializer, payloads, strict=True)
    initializers: dict[str, Any] = {t.name: partial(tensors.read, t, raw) for t, raw in pairs}
    for sparse in graph.sparse_initializer:
        initializers[sparse.values.name] = partial(_refuse_sparse, sparse.values.name)
    inputs, optional_inputs = _inputs(model)
    outputs = list(dict.fromkeys(item.name for item in graph.output))
    if not all(isinstance(name, str) for name in (*inputs, *outputs)):
        raise ModelError("the name of an input or output is not UTF-8 text")
    return OnnxSource(
        opset=next((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), 0),
        nodes=[_node(node, tensors) for node in graph.node],
        stored=initializers,
        inputs=inputs,
        optional_inputs=optional_inputs,
        outputs=outputs,
        metadata={entry.key: entry.value for entry in model.metadata_props},
        files=files,
    )


def _parse(contents: memoryview, label: str) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    try:
        model, payloads = parse_model(contents)
        if model.graph.output:
            return model, payloads
        reason = "its graph has no outputs" if model.HasField("graph") else what_is_wrong(contents)
    except DecodeError:
        reason = what_is_wrong(contents)
    raise ModelError(f"{label} is not an ONNX model: {reason}")


def _refuse_sparse(name: str) -> NoReturn:
    raise UnsupportedOperatorError(f"{name!r} is a sparse tensor, which is not supported")


def _inputs(model: onnx.ModelProto) -> tuple[dict[str, Declaration], dict[str, Declaration]]:
    """Those that must be fed, and those that have a stored value."""
    stored = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    required, optional = {}, {}
    for item in model.graph.input:
        with blame(f"input {item.name!r}"):
            declared = _declaration(item.type)
        if item.name not in stored:
            required[item.name] = declared
        # Before IR version 4 every weight had to be listed, often with a careless shape.
        elif model.ir_version < 4 or declared.axes is None:
            optional[item.name] = declared._replace(axes=stored[item.name])
        else:
            optional[item.name] = declared
    return required, optional


def _declaration(declared: onnx.TypeProto) -> Declaration:
    kind = declared.WhichOneof("value")
    if kind is None:
        raise ModelError("it has no type")
    if kind != "tensor_type":
        raise UnsupportedOperatorError(f"only tensors are supported, not a {kind}")
    tensor = declared.tensor_type
    axes = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else str(axis.dim_param) or None
        for axis in tensor.shape.dim
    )
    return Declaration(element_type(tensor.elem_type), axes if tensor.HasField("shape") else None)


def _node(node: onnx.NodeProto, tensors: TensorReader) -> SourceNode:
    def read_attributes() -> dict[str, Any]:
        return {item.name: _attribute(item, tensors) for item in node.attribute}

    name = str(node.name or next(filter(None, node.output), ""))
    return SourceNode(
        node.op_type, node.domain, name, tuple(node.input), tuple(node.output), read_attributes
    )


def _attribute(attribute: onnx.AttributeProto, tensors: TensorReader) -> Any:
    match attribute.type:
        case attribute.INT:
            return attribute.i
        case attribute.FLOAT:
            return attribute.f
        case attribute.STRING:
            return attribute.s.decode()
        case attribute.INTS:
            return tuple(attribute.ints)
        case attribute.FLOATS:
            return tuple(attribute.floats)
        case attribute.STRINGS:
            return tuple(item.decode() for item in attribute.strings)
        case attribute.TENSOR:
            return tensors.read(attribute.t)
    raise UnsupportedOperatorError(f"the type of the attribute {attribute.name!r} is unsupported")
