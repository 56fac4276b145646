"""One signature of a TFLite model."""

from collections.abc import Mapping, Sequence

from emery.base.errors import ModelError, unknown_name
from emery.base.guards import ShapeGuards
from emery.formats.files import MappedFiles
from emery.formats.refusals import all_called, missing_operators
from emery.formats.source import Declaration, chosen_signature
from emery.formats.tflite.graphs import Operation, Subgraph, Tensor
from emery.formats.tflite.operators import CONVERTERS
from emery.formats.tflite.reader import parse
from emery.formats.tflite.scope import CONTROL, Scope
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Type
from emery.ops import OPERATORS
from emery.ops.variables import Store


class TfliteSource:
    def __init__(self, contents: memoryview, files: MappedFiles, signature: str | None) -> None:
        file = parse(contents)
        signature = chosen_signature(signature, list(file.signatures))
        self._subgraphs, self.files, self.metadata = file.subgraphs, files, file.metadata
        self._main, self._inputs, outputs = file.signatures[signature]
        if not outputs:
            raise ModelError("the TFLite model has no outputs")
        self._tensors = {x.name: x for x in self._main.tensors} | self._inputs | outputs
        self._store = Store()
        self.inputs = {name: Declaration(x.dtype, x.axes) for name, x in self._inputs.items()}
        self.outputs = list(outputs)
        self.optional_inputs: dict[str, Declaration] = {}
        self.declared_outputs: dict[str, Declaration] = {}
        self.aliases: dict[str, str] = {}

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        wanted = self._find(outputs)
        read = {x for operation in self._main.schedule(wanted) for x in operation.inputs}
        return {name for name, x in self._inputs.items() if x in read or x in wanted}

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        wanted = self._find(outputs)
        self._check_supported(self._main.schedule(wanted))
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        variables = Variables(builder, self._store)
        given = {self._inputs[value.name]: value for value in graph.inputs}
        results = Scope(self._subgraphs, builder, given, variables).convert(self._main, wanted)
        graph.outputs = dict(zip(outputs, variables.saved_before(results), strict=True))
        remove_dead_code(graph)
        return graph

    def _find(self, names: Sequence[str]) -> list[Tensor]:
        for name in names:
            if name not in self._tensors:
                raise unknown_name("tensor", name, [*self.outputs, *self._tensors])
        return [self._tensors[name] for name in names]

    def _check_supported(self, operations: list[Operation]) -> None:
        missing: dict[str, list[str]] = {}

        def survey(operations: list[Operation]) -> tuple[int, list[Subgraph]]:
            for operation in operations:
                if operation.kind not in CONVERTERS and operation.kind not in CONTROL:
                    missing.setdefault(operation.kind, []).append(operation.name)
            numbers = [number for item in operations for number in item.subgraph_numbers]
            # A loop's condition is converted twice: before the loop, and after each step.
            numbers += (x.options["cond_subgraph_index"] for x in operations if x.kind == "WHILE")
            return len(operations), [self._subgraphs[number] for number in numbers]

        all_called(survey(operations)[1], lambda called: survey(called.schedule(called.outputs)))
        if missing:
            raise missing_operators(missing)
