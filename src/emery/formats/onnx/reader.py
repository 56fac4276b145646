"""Parse an ONNX file. Of the shapes that it declares, only those of the inputs are trusted."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from emery.base.errors import Error, LimitError, ModelError, UnsupportedOperatorError, error_context
from emery.base.types import Boxed, MapOf, OptionalOf, PartialTensorType, SequenceOf, UnknownType
from emery.formats.checks import check_nesting
from emery.formats.detection import explain_not_onnx
from emery.formats.model_files import ModelFiles
from emery.formats.onnx.graphs import AttributeReference, SourceFunction, SourceGraph, SourceNode
from emery.formats.onnx.resolution import canonical_domain
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.source import OnnxSource
from emery.formats.onnx.tensors import TensorReader, element_type
from emery.formats.onnx.zero_copy import parse_model
from emery.formats.protobuf_wire import MAX_MESSAGE_DEPTH, is_too_deep
from emery.formats.source import Declaration
from emery.formats.zero_copy import Payloads

# A lookup of one of protobuf's own enum values takes many times as long.
_Attribute = SimpleNamespace(**dict(onnx.AttributeProto.AttributeType.items()))


def read_onnx(files: ModelFiles) -> OnnxSource:
    """Parse a model. Its initializers and attributes are read later, when they are needed."""
    model, payloads = _parse(files)
    graph = model.graph
    reader = _GraphReader(TensorReader(files), payloads)
    inputs, optional_inputs = _read_inputs(model)
    outputs = list(dict.fromkeys(item.name for item in graph.output))
    if not all(isinstance(name, str) for name in (*inputs, *outputs)):
        raise ModelError("the name of an input or output is not UTF-8 text")
    return OnnxSource(
        nodes=list(map(reader.node, graph.node)),
        initializers=reader.initializers(graph),
        inputs=inputs,
        outputs=outputs,
        opsets=_read_opsets(model.opset_import),
        functions={
            (canonical_domain(item.domain), item.name, item.overload): reader.function(item)
            for item in model.functions
        },
        optional_inputs=optional_inputs,
        declared_outputs=_lenient_declarations(graph.output),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        files=files.mapped,
        folder=files,
        message=model,
    )


def _parse(files: ModelFiles) -> tuple[onnx.ModelProto, Payloads]:
    if files.message is not None:
        return files.message, Payloads()
    contents = memoryview(b"") if files.contents is None else files.contents
    try:
        model, payloads = parse_model(contents)
        if model.graph.output:
            return model, payloads
        reason = (
            "its graph has no outputs" if model.HasField("graph") else explain_not_onnx(contents)
        )
    except DecodeError as error:
        if is_too_deep(error):
            raise LimitError(
                f"the model's subgraphs or types are nested over {MAX_MESSAGE_DEPTH} messages deep"
            ) from None
        reason = explain_not_onnx(contents)
    raise ModelError(f"{files.label} is not an ONNX model: {reason}")


def _read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for item in imports:
        domain = canonical_domain(item.domain)
        opsets[domain] = max(item.version, opsets.get(domain, 0))
    return opsets


def _read_inputs(model: onnx.ModelProto) -> tuple[dict[str, Declaration], dict[str, Declaration]]:
    """Return the required inputs, and the optional ones, whose default is an initializer."""
    initializer_shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    initializer_shapes |= {
        sparse.values.name: tuple(sparse.dims) for sparse in model.graph.sparse_initializer
    }
    required, optional = {}, {}
    for item in model.graph.input:
        with error_context(f"input {item.name!r}"):
            declared = _declaration(item.type)
        if item.name not in initializer_shapes:
            required[item.name] = declared
        # Before IR version 4 every initializer had to be an input, often with a wrong shape.
        elif model.ir_version < 4 or declared.axes is None:
            optional[item.name] = declared._replace(axes=initializer_shapes[item.name])
        else:
            optional[item.name] = declared
    return required, optional


def _lenient_declarations(items: Iterable[onnx.ValueInfoProto]) -> dict[str, Declaration]:
    """Read declared types, treating one that is invalid or unsupported as unknown."""
    declarations = {}
    for item in items:
        declarations[item.name] = Declaration(None, None)
        with contextlib.suppress(Error):
            declarations[item.name] = _declaration(item.type)
    return declarations


def _declaration(declared: onnx.TypeProto) -> Declaration:
    kind = declared.WhichOneof("value")
    if kind not in ("tensor_type", "sparse_tensor_type"):
        if kind is None:
            raise ModelError("it has no type")
        return Declaration(None, None, _boxed_type(declared))
    tensor = getattr(declared, kind)
    axes = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else str(axis.dim_param) or None
        for axis in tensor.shape.dim
    )
    return Declaration(element_type(tensor.elem_type), axes if tensor.HasField("shape") else None)


def _boxed_type(declared: onnx.TypeProto, depth: int = 0) -> Boxed:
    """Convert a `TypeProto` without its shapes, which often fit only one item of a sequence."""
    check_nesting(depth, "types")
    match kind := declared.WhichOneof("value"):
        case "tensor_type":
            return PartialTensorType(element_type(declared.tensor_type.elem_type))
        case "sequence_type":
            return SequenceOf(_boxed_type(declared.sequence_type.elem_type, depth + 1))
        case "optional_type":
            return OptionalOf(_boxed_type(declared.optional_type.elem_type, depth + 1))
        case "map_type" if declared.map_type.value_type.HasField("tensor_type"):
            codes = declared.map_type.key_type, declared.map_type.value_type.tensor_type.elem_type
            return MapOf(*map(element_type, codes))
        case None:
            return UnknownType()
    raise UnsupportedOperatorError(f"this {kind} is not supported")


class _GraphReader:
    """Converts the protobuf messages of nodes, subgraphs and functions to plain data."""

    def __init__(self, tensors: TensorReader, payloads: Payloads) -> None:
        self._tensors, self._payloads = tensors, payloads

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Callable[[], np.ndarray]]:
        readers: dict[str, Callable[[], np.ndarray]] = {
            tensor.name: partial(self._tensor, tensor) for tensor in graph.initializer
        }
        for sparse in graph.sparse_initializer:
            self._tensors.count_sparse(sparse)
            readers[sparse.values.name] = partial(self._tensors.read_sparse, sparse)
        return readers

    def node(self, node: onnx.NodeProto, depth: int = 0) -> SourceNode:
        # A slice of a repeated field is much faster than iterating over it.
        attributes, subgraphs = node.attribute[:], {}
        for item in attributes:
            if (kind := item.type) == _Attribute.GRAPH and not item.ref_attr_name:
                subgraphs[item.name] = self._subgraph(item.g, depth + 1)
            elif kind == _Attribute.SPARSE_TENSOR:
                self._tensors.count_sparse(item.sparse_tensor)
        return SourceNode(
            str(node.op_type),
            str(node.domain),
            str(node.name or next(filter(None, node.output), "")),
            tuple(node.input[:]),
            tuple(node.output[:]),
            partial(self._attributes, attributes),
            subgraphs,
            node.overload,
        )

    def function(self, function: onnx.FunctionProto) -> SourceFunction:
        inputs = dict.fromkeys(function.input, Declaration(None, None))
        body = SourceGraph(list(map(self.node, function.node)), {}, inputs, list(function.output))
        names = frozenset([*function.attribute, *(item.name for item in function.attribute_proto)])
        defaults = partial(self._attributes, function.attribute_proto)
        return SourceFunction(
            function.name, body, _read_opsets(function.opset_import), names, defaults
        )

    def _tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        return self._tensors.read(tensor, self._payloads.of(tensor))

    def _subgraph(self, graph: onnx.GraphProto, depth: int) -> SourceGraph:
        check_nesting(depth, "subgraphs")
        nodes = [self.node(node, depth) for node in graph.node]
        outputs = [item.name for item in graph.output]
        return SourceGraph(
            nodes, self.initializers(graph), _lenient_declarations(graph.input), outputs
        )

    def _attributes(self, attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        return {
            item.name: AttributeReference(item.ref_attr_name)
            if item.ref_attr_name
            else self._attribute_value(item)
            for item in attributes
            if item.ref_attr_name or item.type != _Attribute.GRAPH
        }

    def _attribute_value(self, attribute: onnx.AttributeProto) -> Any:
        match attribute.type:
            case _Attribute.INT:
                return attribute.i
            case _Attribute.FLOAT:
                return attribute.f
            case _Attribute.STRING:
                return attribute.s.decode()
            case _Attribute.INTS:
                return tuple(attribute.ints[:])
            case _Attribute.FLOATS:
                return tuple(attribute.floats)
            case _Attribute.STRINGS:
                return tuple(item.decode() for item in attribute.strings)
            case _Attribute.TENSOR:
                return self._tensor(attribute.t)
            case _Attribute.TENSORS:
                return tuple(map(self._tensors.read, attribute.tensors))
            case _Attribute.SPARSE_TENSOR:
                return self._tensors.read_sparse(attribute.sparse_tensor)
            case _Attribute.TYPE_PROTO:
                return _boxed_type(attribute.tp)
        raise UnsupportedOperatorError(
            f"the type of the attribute {attribute.name!r} is unsupported"
        )
