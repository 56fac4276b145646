"""One signature of a TFLite model."""

from collections.abc import Mapping, Sequence

from emery.base.errors import (
    BackendError,
    ModelError,
    unknown_name,
)
from emery.base.order import dependencies_first
from emery.formats.files import MappedFiles
from emery.formats.refusals import missing_operators
from emery.formats.source import Declaration
from emery.formats.tflite.graphs import Operation, Subgraph, Tensor, TfliteFile
from emery.formats.tflite.operators import CONVERTERS
from emery.formats.tflite.scope import CONTROL, Scope
from emery.formats.tflite.variables import Variables
from emery.ir.builder import Builder
from emery.ir.graph import Graph, Value
from emery.ir.requirements import Hopes
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Type
from emery.ops import OPERATORS
from emery.ops.state import Store

_USUAL_SIGNATURE = "serving_default"


def read_tflite(contents: memoryview, files: MappedFiles, signature: str | None) -> "TfliteSource":
    try:
        from emery.formats.tflite.reader import parse
    except ImportError:
        raise BackendError("a TFLite model needs the extra `tflite`: pip install tflite") from None
    return TfliteSource(parse(contents), files, signature)


class TfliteSource:
    def __init__(self, file: TfliteFile, files: MappedFiles, signature: str | None) -> None:
        keys = list(file.signatures)
        if signature is None:
            signature = _USUAL_SIGNATURE if _USUAL_SIGNATURE in keys else keys[0]
        elif signature not in keys:
            raise unknown_name("signature", signature, filter(None, keys))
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

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        wanted = self._find(outputs)
        read = {x for operation in self._main.schedule(wanted) for x in operation.inputs}
        return {name for name, x in self._inputs.items() if x in read or x in wanted}

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], hopes: Hopes | None = None
    ) -> Graph:
        self.files.check_unchanged()
        wanted = self._find(outputs)
        self._check_supported(self._main.schedule(wanted))
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], hopes=hopes)
        builder = Builder(graph)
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
        def called_by(operations: list[Operation]) -> list[Subgraph]:
            return [self._subgraphs[n] for item in operations for n in item.subgraph_numbers]

        for subgraph in dependencies_first(
            called_by(operations), lambda s: called_by(s.operations)
        ):
            operations = operations + subgraph.schedule(subgraph.outputs)
        missing: dict[str, list[str]] = {}
        for operation in operations:
            if operation.kind not in CONVERTERS and operation.kind not in CONTROL:
                missing.setdefault(operation.kind, []).append(operation.name)
        if missing:
            raise missing_operators(missing)
