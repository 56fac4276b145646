"""The `Source` of a TFLite model."""

from collections.abc import Mapping, Sequence

from emery.base.errors import ModelError, UnsupportedOperatorError, unknown_name_error
from emery.base.guards import ShapeGuards
from emery.base.types import Type
from emery.formats.checks import reachable_functions, unsupported_operators_error
from emery.formats.files import MappedFiles
from emery.formats.source import Declaration, choose_signature
from emery.formats.tflite.graphs import Subgraph, TfliteOperator, TfliteTensor
from emery.formats.tflite.operators import CONVERTERS
from emery.formats.tflite.operators.registry import is_split_complex
from emery.formats.tflite.reader import parse
from emery.formats.tflite.scope import SCOPE_CONVERTERS, TfliteScope
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops import OPERATORS
from emery.ops.variables import VariableStore


class TfliteSource:
    """One SignatureDef of a TFLite model, or its first subgraph if it has none."""

    def __init__(self, contents: memoryview, files: MappedFiles, signature: str | None) -> None:
        file = parse(contents)
        signature = choose_signature(signature, list(file.signatures))
        self._subgraphs, self.files, self.metadata = file.subgraphs, files, file.metadata
        self._main, self._inputs, outputs = file.signatures[signature]
        if not outputs:
            raise ModelError("the TFLite model has no outputs")
        self._tensors = {x.name: x for x in self._main.tensors} | self._inputs | outputs
        self._store = VariableStore()
        self.inputs = {name: Declaration(x.dtype, x.axes) for name, x in self._inputs.items()}
        self.outputs = list(outputs)
        self.optional_inputs: dict[str, Declaration] = {}
        self.declared_outputs: dict[str, Declaration] = {}
        self.aliases: dict[str, str] = {}

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        tensors = self._find_tensors(outputs)
        consumed = {x for operator in self._main.schedule(tensors) for x in operator.inputs}
        return {name for name, x in self._inputs.items() if x in consumed or x in tensors}

    def read_all_files(self) -> None:
        """Do nothing: a TFLite model is one file."""

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        tensors = self._find_tensors(outputs)
        self._check_supported(self._main.schedule(tensors))
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        variables = Variables(builder, self._store)
        values = {self._inputs[value.name]: value for value in graph.inputs}
        scope = TfliteScope(self._subgraphs, builder, values, variables)
        results = scope.convert(self._main, tensors)
        for name, tensor, result in zip(outputs, tensors, results, strict=True):
            if is_split_complex(tensor, result):
                raise UnsupportedOperatorError(f"the output {name!r} is complex")
        graph.outputs = dict(zip(outputs, variables.save_assigned(results), strict=True))
        remove_dead_code(graph)
        return graph

    def _find_tensors(self, names: Sequence[str]) -> list[TfliteTensor]:
        for name in names:
            if name not in self._tensors:
                raise unknown_name_error("tensor", name, [*self.outputs, *self._tensors])
        return [self._tensors[name] for name in names]

    def _check_supported(self, operators: list[TfliteOperator]) -> None:
        missing: dict[str, list[str]] = {}

        def scan(operators: list[TfliteOperator]) -> tuple[int, list[Subgraph]]:
            for operator in operators:
                if operator.opcode not in CONVERTERS and operator.opcode not in SCOPE_CONVERTERS:
                    missing.setdefault(operator.opcode, []).append(operator.name)
            indices = [index for item in operators for index in item.subgraph_indices]
            # A loop's condition is converted twice: before the loop, and after each iteration.
            indices += (x.options["cond_subgraph_index"] for x in operators if x.opcode == "WHILE")
            return len(operators), [self._subgraphs[index] for index in indices]

        _, calls = scan(operators)
        reachable_functions(calls, lambda called: scan(called.schedule(called.outputs)))
        if missing:
            raise unsupported_operators_error(missing)
