"""The `Source` of an ONNX model, which was read from a file or built in code."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from emery.base.errors import ModelError, unknown_name_error
from emery.base.guards import ShapeGuards
from emery.base.types import Type
from emery.formats.files import MappedFiles
from emery.formats.folders import OnnxFolder
from emery.formats.onnx.graphs import Functions, SourceGraph, SourceNode
from emery.formats.onnx.resolution import check_supported
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.scope import ConversionContext, OnnxScope
from emery.formats.onnx.tensors import tensors_in
from emery.formats.source import Declaration
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops import OPERATORS


@dataclass(eq=False)
class OnnxSource(SourceGraph):
    """An ONNX model: its main graph, with its opsets, functions and metadata."""

    opsets: dict[str, int] = field(default_factory=dict)
    functions: Functions = field(default_factory=dict)
    optional_inputs: dict[str, Declaration] = field(default_factory=dict)
    declared_outputs: dict[str, Declaration] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    files: MappedFiles = field(default_factory=MappedFiles)
    folder: OnnxFolder | None = None
    # The parsed message. If it came from a file or from bytes, it lacks the large `raw_data`.
    message: onnx.ModelProto = field(default_factory=onnx.ModelProto, repr=False)

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        read = {name for node in self.schedule(outputs) for name in node.consumed_names}
        return read.union(outputs) & (self.inputs.keys() | self.optional_inputs.keys())

    def branch_only_inputs(self) -> dict[str, SourceGraph]:
        """The inputs that just one branch reads, of an If whose condition is itself an input."""
        readers: dict[str, set[SourceGraph]] = {name: set() for name in self.inputs}
        for node in self.nodes:
            is_chosen = node.op_type == "If" and readers.keys() >= set(node.inputs)
            for name in readers.keys() & (node.inputs if is_chosen else node.consumed_names):
                readers[name].add(self)
            for branch in node.subgraphs.values() if is_chosen else ():
                for name in readers.keys() & branch.captures:
                    readers[name].add(branch)
        return {
            name: graphs.pop()
            for name, graphs in readers.items()
            if len(graphs) == 1 and self not in graphs
        }

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        nodes = self.schedule(outputs)
        check_supported(nodes, self.opsets, self.functions)
        graph = Graph(
            OPERATORS, [Value.of(name, type_) for name, type_ in inputs.items()], guards=guards
        )
        graph.source_values = {value.name: value for value in graph.inputs}
        context = ConversionContext(self.opsets, self.functions, self.files)
        scope = OnnxScope(self, context, GraphBuilder(graph), graph.source_values)
        results = scope.convert(nodes, outputs)
        graph.outputs = dict(zip(outputs, results, strict=True))
        remove_dead_code(graph)
        return graph

    def read_all_files(self) -> None:
        for location in dict.fromkeys(_external_locations(self.message)):
            with contextlib.suppress(ModelError, ValueError):
                assert self.folder
                self.folder.read_external_data(location)

    def schedule(self, outputs: Sequence[str]) -> list[SourceNode]:
        for name in outputs:
            if not self.defines(name):
                if name in self.outputs:
                    raise ModelError(f"nothing produces the output {name!r}")
                raise unknown_name_error(
                    "tensor", name, [*self.outputs, *self.inputs, *self.producers]
                )
        return super().schedule(outputs)


def _external_locations(model: onnx.ModelProto) -> Iterator[str]:
    """Yield the file of each external tensor."""
    for tensor in tensors_in(model):
        if tensor.data_location == tensor.EXTERNAL:
            yield {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
