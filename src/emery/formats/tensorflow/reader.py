"""Convert a GraphDef's protobuf messages to nodes and functions."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from emery.base.errors import ModelError, error_context
from emery.formats.tensorflow.dataflow import schedule
from emery.formats.tensorflow.graphs import (
    FunctionDefinition,
    Port,
    ScheduledBody,
    TensorAttribute,
    TfFunction,
    TfNode,
)
from emery.formats.tensorflow.operators import OUTPUT_NAMES
from emery.formats.tensorflow.tensors import axes_of, element_type, read_tensor, unpacked_bytes
from emery.formats.tensorflow.variable_writes import WriteAnalysis
from emery.formats.unpacking import UnpackBudget
from emery.formats.zero_copy import Payloads


class ParsedGraphDef:
    """A GraphDef's nodes, and its function library, whose functions are parsed on demand."""

    def __init__(self, graph: Any, payloads: Payloads, file_bytes: int) -> None:
        self._payloads = payloads
        self.writes = WriteAnalysis()
        self._constants = UnpackBudget("the model's constants", file_bytes)
        self._library = {item.signature.name: item for item in graph.library.function}
        self._functions: dict[str, TfFunction] = {}
        self._attribute_readers: dict[str, Callable[[Any], Any]] = {
            "s": lambda text: text.decode(errors="surrogateescape"),
            "type": element_type,
            "shape": axes_of,
            "tensor": self._tensor_attribute,
            "func": lambda named: self._function(named.name),
        }
        self.nodes = self._nodes(graph.node, Port.parse)

    def body(self, definition: FunctionDefinition) -> ScheduledBody:
        return schedule(definition, self.writes)

    def _nodes(self, protos: Iterable[Any], port: Callable[[str], Port]) -> dict[str, TfNode]:
        nodes = {}
        for proto in protos:
            op_type, name = proto.op, proto.name
            if name in nodes:
                raise ModelError(f"two nodes are named {name!r}")
            attributes = {k: self._attribute(v) for k, v in proto.attr.items() if k[:1] != "_"}
            if op_type in self._library:
                op_type, attributes = "PartitionedCall", {"f": self._function(op_type)}
            inputs = tuple(port(text) for text in proto.input if text[:1] != "^")
            control_inputs = tuple(text[1:] for text in proto.input if text[:1] == "^")
            nodes[name] = TfNode(op_type, name, inputs, attributes, control_inputs)
        return nodes

    def _attribute(self, value: Any) -> Any:
        kind = value.WhichOneof("value")
        if kind == "list":
            elements = ((f.name, item) for f, items in value.list.ListFields() for item in items)
            return [self._attribute_element(*pair) for pair in elements]
        return kind and self._attribute_element(kind, getattr(value, kind))

    def _attribute_element(self, kind: str, item: Any) -> Any:
        return self._attribute_readers[kind](item) if kind in self._attribute_readers else item

    def _tensor_attribute(self, tensor: Any) -> TensorAttribute:
        self._constants.add(unpacked_bytes(tensor))
        return TensorAttribute(partial(read_tensor, tensor, self._payloads.of(tensor)))

    def _function(self, name: str) -> TfFunction:
        if name not in self._functions:
            self._functions[name] = TfFunction(partial(self._define, name), self.body)
        return self._functions[name]

    def _define(self, name: str) -> FunctionDefinition:
        if name not in self._library:
            raise ModelError(f"the model calls the function {name!r}, but lacks it")
        function = self._library[name]
        port = partial(
            _function_port, {node.name: node.op for node in function.node_def}, self._library
        )
        with error_context(f"the function {name!r}"):
            return FunctionDefinition(
                self._nodes(function.node_def, port),
                [Port(argument.name) for argument in function.signature.input_arg],
                [port(function.ret.get(item.name, "")) for item in function.signature.output_arg],
                sorted(function.control_ret.values()),
            )


def _function_port(op_types: Mapping[str, str], library: Mapping[str, Any], text: str) -> Port:
    """Parse a function's `node:output:index`, whose index counts within the named output."""
    if text.count(":") < 2:
        return Port(text.partition(":")[0])
    node, output, number = text.rsplit(":", 2)
    op_type = op_types.get(node, "")
    called = library.get(op_type)
    names = (
        [item.name for item in called.signature.output_arg] if called else OUTPUT_NAMES.get(op_type)
    )
    return Port(node, int(number) + (names.index(output) if names else 0))
