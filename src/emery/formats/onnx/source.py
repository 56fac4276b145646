"""An ONNX model: its interface, and its nodes put in order and converted."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from emery.base.errors import ModelError, UnsupportedOperatorError, list_names, unknown_name
from emery.formats.diagnosis import what_is_wrong
from emery.formats.files import MappedFiles
from emery.formats.onnx import versions
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import Fetch, TensorReader, element_type
from emery.formats.onnx.wire import parse_model
from emery.formats.source import Declaration
from emery.ir.builder import Builder, blame
from emery.ir.graph import Graph, TensorType, Value
from emery.ops import OPERATORS

_DEFAULT_DOMAINS = ("", "ai.onnx")


class OnnxSource:
    """Shapes that the file declares for outputs and intermediates are never read."""

    def __init__(self, stored: Path | bytes, fetch: Fetch | None = None) -> None:
        self.files = MappedFiles()
        path = stored if isinstance(stored, Path) else None
        contents = self.files.read(stored) if isinstance(stored, Path) else memoryview(stored)
        model, payloads = _parse(contents, repr(str(path)) if path else "the data")
        graph = model.graph
        self._tensors = TensorReader(self.files, path, fetch)
        self._opset = next((o.version for o in model.opset_import if _is_default(o.domain)), 0)
        self._stored = {
            t.name: (t, raw) for t, raw in zip(graph.initializer, payloads, strict=True)
        }
        self._sparse = {tensor.values.name for tensor in graph.sparse_initializer}
        self._nodes = list(graph.node)
        self._read_interface(model)
        self._producers = self._find_producers()

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        read = {name for index in self._schedule(outputs) for name in self._nodes[index].input}
        return read.union(outputs) & (self.inputs.keys() | self.optional_inputs.keys())

    def build(self, inputs: Mapping[str, TensorType], outputs: Sequence[str]) -> Graph:
        self.files.check_unchanged()
        order = self._schedule(outputs)
        self._refuse_unsupported(order)
        used = {name for index in order for name in self._nodes[index].input}.union(outputs) - {""}
        graph = Graph(OPERATORS, [Value(name, *type_) for name, type_ in inputs.items()])
        builder = Builder(graph)
        values = {value.name: value for value in graph.inputs}

        def value_of(name: str) -> Value:
            if name not in values:
                values[name] = builder.constant(self._tensors.read(*self._stored[name]), name=name)
            return values[name]

        for index in order:
            proto, name = self._nodes[index], self._node_name(index)
            builder.origins = (name,)
            with blame(f"{proto.op_type} node {name!r}"):
                attributes = {item.name: self._attribute(item) for item in proto.attribute}
            operands = [value_of(item) if item else None for item in proto.input]
            wanted = [item in used for item in proto.output]
            node = versions.OnnxNode(
                builder, proto.op_type, name, self._opset, operands, attributes, wanted
            )
            for item, value in zip(proto.output, versions.convert(node), strict=False):
                values[item], value.name = value, item
        graph.outputs = {name: value_of(name) for name in outputs}
        return graph

    def _read_interface(self, model: onnx.ModelProto) -> None:
        self.inputs: dict[str, Declaration] = {}
        self.optional_inputs: dict[str, Declaration] = {}
        for item in model.graph.input:
            with blame(f"input {item.name!r}"):
                declared = _declaration(item.type)
            if item.name not in self._stored:
                self.inputs[item.name] = declared
                continue
            # Before IR version 4 every weight had to be listed, often with a careless shape.
            if model.ir_version < 4 or declared.axes is None:
                declared = declared._replace(axes=tuple(self._stored[item.name][0].dims))
            self.optional_inputs[item.name] = declared
        self.outputs = list(dict.fromkeys(item.name for item in model.graph.output))
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        if not all(isinstance(name, str) for name in (*self.inputs, *self.outputs)):
            raise ModelError("the name of an input or output is not UTF-8 text")

    def _find_producers(self) -> dict[str, int]:
        producers: dict[str, int] = {}
        for index, node in enumerate(self._nodes):
            for name in filter(None, node.output):
                if name in producers or name in self.inputs or name in self._stored:
                    raise ModelError(f"the tensor {name!r} is defined twice")
                producers[name] = index
        return producers

    def _schedule(self, outputs: Sequence[str]) -> list[int]:
        """The nodes that `outputs` need: in the file's order, but each after its producers."""
        for name in outputs:
            if not self._is_defined(name):
                if name in self.outputs:
                    raise ModelError(f"nothing produces the output {name!r}")
                raise unknown_name("tensor", name, [*self.outputs, *self.inputs, *self._producers])
        needed = {self._producers[name] for name in outputs if name in self._producers}
        waiting = list(needed)
        while waiting:
            found = set(self._dependencies(waiting.pop())) - needed
            needed |= found
            waiting += found
        placed: dict[int, None] = {}
        for root in sorted(needed):
            path = {root: self._dependencies(root)}
            while path:
                index, remaining = next(reversed(path.items()))
                dependency = next((item for item in remaining if item not in placed), None)
                if dependency is None:
                    placed[index] = None
                    path.popitem()
                elif dependency in path:
                    name = self._node_name(dependency)
                    raise ModelError(f"the graph has a cycle through the node {name!r}")
                else:
                    path[dependency] = self._dependencies(dependency)
        return list(placed)

    def _dependencies(self, index: int) -> Iterator[int]:
        for name in filter(None, self._nodes[index].input):
            if name in self._producers:
                yield self._producers[name]
            elif not self._is_defined(name):
                reader = self._node_name(index)
                raise ModelError(f"the node {reader!r} reads {name!r}, which nothing produces")

    def _is_defined(self, name: str) -> bool:
        if name in self._sparse:
            raise UnsupportedOperatorError(f"{name!r} is a sparse tensor, which is not supported")
        return name in self._producers or name in self.inputs or name in self._stored

    def _refuse_unsupported(self, order: list[int]) -> None:
        missing: dict[str, list[str]] = {}
        for index in order:
            node = self._nodes[index]
            if not _is_default(node.domain):
                kind = f"{node.domain}.{node.op_type}"
            elif not versions.is_supported(node.op_type):
                kind = node.op_type
            else:
                continue
            missing.setdefault(kind, []).append(self._node_name(index))
        if missing:
            lines = (f"\n  {kind!r} in {list_names(nodes)}" for kind, nodes in missing.items())
            raise UnsupportedOperatorError(f"these operators are not supported:{''.join(lines)}")
        if order and self._opset < 1:
            raise ModelError("the model imports no version of the default operator set")

    def _node_name(self, index: int) -> str:
        node = self._nodes[index]
        return str(node.name or next(filter(None, node.output), f"#{index}"))

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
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
            case attribute.TENSOR:
                return self._tensors.read(attribute.t)
        raise UnsupportedOperatorError(
            f"the type of the attribute {attribute.name!r} is unsupported"
        )


def _is_default(domain: str) -> bool:
    return domain in _DEFAULT_DOMAINS


def _parse(contents: memoryview, label: str) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    try:
        model, payloads = parse_model(contents)
        if model.graph.output:
            return model, payloads
        reason = "its graph has no outputs" if model.HasField("graph") else what_is_wrong(contents)
    except DecodeError:
        reason = what_is_wrong(contents)
    raise ModelError(f"{label} is not an ONNX model: {reason}")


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
