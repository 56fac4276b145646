"""From a GraphDef to nodes and functions."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from emery.base.errors import ModelError, error_context
from emery.formats.tensorflow.dataflow import schedule
from emery.formats.tensorflow.graphs import Body, Definition, Function, Node, Port, Stored
from emery.formats.tensorflow.operators import OUTPUT_NAMES
from emery.formats.tensorflow.tensors import axes_of, element_type, filled_bytes, read_tensor
from emery.formats.tensorflow.writes import Writes
from emery.formats.unpacking import Unpacking


class GraphFile:
    def __init__(self, graph: Any, file_bytes: int) -> None:
        self.writes = Writes()
        self._constants = Unpacking("the model's constants", file_bytes)
        self._library = {item.signature.name: item for item in graph.library.function}
        self._functions: dict[str, Function] = {}
        self._readers: dict[str, Callable[[Any], Any]] = {
            "s": lambda text: text.decode(errors="surrogateescape"),
            "type": element_type,
            "shape": axes_of,
            "tensor": self._stored,
            "func": lambda named: self._function(named.name),
        }
        self.nodes = self._nodes(graph.node, Port.parse)

    def body(self, definition: Definition) -> Body:
        return schedule(definition, self.writes)

    def _nodes(self, protos: Iterable[Any], port: Callable[[str], Port]) -> dict[str, Node]:
        nodes = {}
        for proto in protos:
            kind, name = proto.op, proto.name
            if name in nodes:
                raise ModelError(f"two nodes are named {name!r}")
            attributes = {k: self._attribute(v) for k, v in proto.attr.items() if k[:1] != "_"}
            if kind in self._library:
                kind, attributes = "PartitionedCall", {"f": self._function(kind)}
            inputs = tuple(port(text) for text in proto.input if text[:1] != "^")
            after = tuple(text[1:] for text in proto.input if text[:1] == "^")
            nodes[name] = Node(kind, name, inputs, attributes, after)
        return nodes

    def _attribute(self, value: Any) -> Any:
        kind = value.WhichOneof("value")
        if kind == "list":
            listed = ((f.name, item) for f, items in value.list.ListFields() for item in items)
            return [self._plain(*pair) for pair in listed]
        return kind and self._plain(kind, getattr(value, kind))

    def _plain(self, kind: str, item: Any) -> Any:
        return self._readers[kind](item) if kind in self._readers else item

    def _stored(self, tensor: Any) -> Stored:
        self._constants.add(filled_bytes(tensor))
        return Stored(partial(read_tensor, tensor))

    def _function(self, name: str) -> Function:
        if name not in self._functions:
            self._functions[name] = Function(partial(self._define, name), self.body)
        return self._functions[name]

    def _define(self, name: str) -> Definition:
        if name not in self._library:
            raise ModelError(f"the model calls the function {name!r}, but lacks it")
        function = self._library[name]
        port = partial(
            _named_port, {node.name: node.op for node in function.node_def}, self._library
        )
        with error_context(f"the function {name!r}"):
            return Definition(
                self._nodes(function.node_def, port),
                [Port(argument.name) for argument in function.signature.input_arg],
                [port(function.ret.get(item.name, "")) for item in function.signature.output_arg],
                sorted(function.control_ret.values()),
            )


def _named_port(kinds: Mapping[str, str], library: Mapping[str, Any], text: str) -> Port:
    """In a function a port is `node:output:number`, and the number counts within that output."""
    if text.count(":") < 2:
        return Port(text.partition(":")[0])
    node, output, number = text.rsplit(":", 2)
    kind = kinds.get(node, "")
    called = library.get(kind)
    names = (
        [item.name for item in called.signature.output_arg] if called else OUTPUT_NAMES.get(kind)
    )
    return Port(node, int(number) + (names.index(output) if names else 0))
