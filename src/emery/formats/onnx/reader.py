"""Read an ONNX file. Nothing relies on the shapes that it declares, but for its inputs'."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from emery.base.errors import Error, LimitError, ModelError, UnsupportedOperatorError, error_context
from emery.formats.detection import what_is_wrong
from emery.formats.files import MappedFiles
from emery.formats.folders import Fetch
from emery.formats.onnx.graphs import Reference, SourceFunction, SourceGraph, SourceNode
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.source import OnnxSource
from emery.formats.onnx.support import plain_domain
from emery.formats.onnx.tensors import TensorReader, element_type
from emery.formats.onnx.wire import parse_model
from emery.formats.refusals import check_nesting
from emery.formats.source import Declaration
from emery.formats.wire import MAX_MESSAGE_DEPTH, is_too_deep
from emery.ir.types import Boxed, MapOf, OptionalOf, PartialTensorType, SequenceOf, UnknownType

Payloads = Sequence[memoryview | None]


def read_onnx(
    stored: Path | bytes | onnx.ModelProto, files: MappedFiles, fetch: Fetch | None
) -> OnnxSource:
    path = stored if isinstance(stored, Path) else None
    model, payloads = _parse(stored, files)
    graph, reader = model.graph, _Reader(TensorReader(files, path, fetch))
    inputs, optional_inputs = _inputs(model)
    outputs = list(dict.fromkeys(item.name for item in graph.output))
    if not all(isinstance(name, str) for name in (*inputs, *outputs)):
        raise ModelError("the name of an input or output is not UTF-8 text")
    return OnnxSource(
        nodes=list(map(reader.node, graph.node)),
        stored=reader.initializers(graph, payloads),
        inputs=inputs,
        outputs=outputs,
        opsets=_opsets(model.opset_import),
        functions={
            (plain_domain(item.domain), item.name, item.overload): reader.function(item)
            for item in model.functions
        },
        optional_inputs=optional_inputs,
        declared_outputs=_hints(graph.output),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        files=files,
        message=model,
    )


def _parse(
    stored: Path | bytes | onnx.ModelProto, files: MappedFiles
) -> tuple[onnx.ModelProto, Payloads]:
    if isinstance(stored, onnx.ModelProto):
        # The caller may change theirs, and one of over 2 GB cannot be made into bytes.
        model = onnx.ModelProto()
        model.CopyFrom(stored)
        if not model.graph.output:
            raise ModelError("the data is not an ONNX model: its graph has no outputs")
        return model, ()
    contents = files.read(stored) if isinstance(stored, Path) else memoryview(stored)
    try:
        model, payloads = parse_model(contents)
        if model.graph.output:
            return model, payloads
        reason = "its graph has no outputs" if model.HasField("graph") else what_is_wrong(contents)
    except DecodeError as error:
        if is_too_deep(error):
            raise LimitError(
                f"the model's subgraphs or types are nested over {MAX_MESSAGE_DEPTH} messages deep"
            ) from None
        reason = what_is_wrong(contents)
    label = repr(str(stored)) if isinstance(stored, Path) else "the data"
    raise ModelError(f"{label} is not an ONNX model: {reason}")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for item in imports:
        domain = plain_domain(item.domain)
        opsets[domain] = max(item.version, opsets.get(domain, 0))
    return opsets


def _inputs(model: onnx.ModelProto) -> tuple[dict[str, Declaration], dict[str, Declaration]]:
    """Those that must be fed, and those that have a stored value."""
    stored = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    stored |= {sparse.values.name: tuple(sparse.dims) for sparse in model.graph.sparse_initializer}
    required, optional = {}, {}
    for item in model.graph.input:
        with error_context(f"input {item.name!r}"):
            declared = _declaration(item.type)
        if item.name not in stored:
            required[item.name] = declared
        # Before IR version 4 every weight had to be listed, often with a careless shape.
        elif model.ir_version < 4 or declared.axes is None:
            optional[item.name] = declared._replace(axes=stored[item.name])
        else:
            optional[item.name] = declared
    return required, optional


def _hints(items: Iterable[onnx.ValueInfoProto]) -> dict[str, Declaration]:
    hints = {}
    for item in items:
        hints[item.name] = Declaration(None, None)
        with contextlib.suppress(Error):
            hints[item.name] = _declaration(item.type)
    return hints


def _declaration(declared: onnx.TypeProto) -> Declaration:
    kind = declared.WhichOneof("value")
    if kind not in ("tensor_type", "sparse_tensor_type"):
        if kind is None:
            raise ModelError("it has no type")
        return Declaration(None, None, _boxed(declared))
    tensor = getattr(declared, kind)
    axes = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else str(axis.dim_param) or None
        for axis in tensor.shape.dim
    )
    return Declaration(element_type(tensor.elem_type), axes if tensor.HasField("shape") else None)


def _boxed(declared: onnx.TypeProto, depth: int = 0) -> Boxed:
    """The shapes that files declare for items are too often those of just one of them."""
    check_nesting(depth, "types")
    match kind := declared.WhichOneof("value"):
        case "tensor_type":
            return PartialTensorType(element_type(declared.tensor_type.elem_type))
        case "sequence_type":
            return SequenceOf(_boxed(declared.sequence_type.elem_type, depth + 1))
        case "optional_type":
            return OptionalOf(_boxed(declared.optional_type.elem_type, depth + 1))
        case "map_type" if declared.map_type.value_type.HasField("tensor_type"):
            codes = declared.map_type.key_type, declared.map_type.value_type.tensor_type.elem_type
            return MapOf(*map(element_type, codes))
        case None:
            return UnknownType()
    raise UnsupportedOperatorError(f"this {kind} is not supported")


class _Reader:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors

    def initializers(
        self, graph: onnx.GraphProto, payloads: Payloads = ()
    ) -> dict[str, Callable[[], np.ndarray]]:
        pairs = zip(graph.initializer, payloads or [None] * len(graph.initializer), strict=True)
        stored: dict[str, Callable[[], np.ndarray]] = {
            tensor.name: partial(self._tensors.read, tensor, raw) for tensor, raw in pairs
        }
        for sparse in graph.sparse_initializer:
            self._tensors.count_dense(sparse)
            stored[sparse.values.name] = partial(self._tensors.read_sparse, sparse)
        return stored

    def node(self, node: onnx.NodeProto, depth: int = 0) -> SourceNode:
        nested = [a for a in node.attribute if a.type == a.GRAPH and not a.ref_attr_name]
        for item in node.attribute:
            if item.type == item.SPARSE_TENSOR:
                self._tensors.count_dense(item.sparse_tensor)
        return SourceNode(
            str(node.op_type),
            str(node.domain),
            str(node.name or next(filter(None, node.output), "")),
            tuple(node.input),
            tuple(node.output),
            partial(self._attributes, node.attribute),
            {item.name: self._subgraph(item.g, depth + 1) for item in nested},
            node.overload,
        )

    def function(self, function: onnx.FunctionProto) -> SourceFunction:
        inputs = dict.fromkeys(function.input, Declaration(None, None))
        body = SourceGraph(list(map(self.node, function.node)), {}, inputs, list(function.output))
        names = frozenset([*function.attribute, *(item.name for item in function.attribute_proto)])
        defaults = partial(self._attributes, function.attribute_proto)
        return SourceFunction(function.name, body, _opsets(function.opset_import), names, defaults)

    def _subgraph(self, graph: onnx.GraphProto, depth: int) -> SourceGraph:
        check_nesting(depth, "subgraphs")
        nodes = [self.node(node, depth) for node in graph.node]
        outputs = [item.name for item in graph.output]
        return SourceGraph(nodes, self.initializers(graph), _hints(graph.input), outputs)

    def _attributes(self, attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        return {
            item.name: Reference(item.ref_attr_name) if item.ref_attr_name else self._value(item)
            for item in attributes
            if item.ref_attr_name or item.type != item.GRAPH
        }

    def _value(self, attribute: onnx.AttributeProto) -> Any:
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
                return self._tensors.read(attribute.t)
            case attribute.TENSORS:
                return tuple(map(self._tensors.read, attribute.tensors))
            case attribute.SPARSE_TENSOR:
                return self._tensors.read_sparse(attribute.sparse_tensor)
            case attribute.TYPE_PROTO:
                return _boxed(attribute.tp)
        raise UnsupportedOperatorError(
            f"the type of the attribute {attribute.name!r} is unsupported"
        )
