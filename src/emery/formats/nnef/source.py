"""An NNEF model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context, unknown_name
from emery.base.guards import ShapeGuards
from emery.formats.files import MappedFiles, text_of
from emery.formats.folders import Folder
from emery.formats.nnef.dialect import is_tracts, parse_tracts
from emery.formats.nnef.khronos import parse_standard
from emery.formats.nnef.operators import CONVERTERS, as_tensor, element_type
from emery.formats.nnef.scope import SIZE_FUNCTIONS, Scope
from emery.formats.nnef.syntax import Assignment, Call, Document, Name, names_in, parts_of
from emery.formats.nnef.tensors import dequantized, read_tensor
from emery.formats.refusals import all_called, missing_operators
from emery.formats.source import Declaration
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Type
from emery.ops import OPERATORS
from emery.ops.terms import Term

_QUANTIZATION_FILE = "graph.quant"
_EXTERNALS = ("external", "tract_core_external")


def _parse(contents: memoryview, folder: Folder) -> Document:
    try:
        text, has_quant = text_of(contents), folder.has(_QUANTIZATION_FILE)
        quant = text_of(folder.read(_QUANTIZATION_FILE)) if has_quant else None
    except UnicodeError as error:
        raise ModelError(f"the NNEF model's text is not UTF-8: {error}") from None
    if not is_tracts(text):
        return parse_standard(text, quant, CONVERTERS)
    if quant:
        raise UnsupportedOperatorError("tract's quantized tensors are not supported")
    return parse_tracts(text)


class NnefSource:
    def __init__(self, contents: memoryview, folder: Folder, files: MappedFiles) -> None:
        self._document, self._folder, self.files = _parse(contents, folder), folder, files
        graph = self._document.graph
        self._assignments, externals = [], {}
        for assignment in graph.assignments:
            targets, value = assignment
            if (
                isinstance(targets, Name)
                and isinstance(value, Call)
                and value.operator in _EXTERNALS
            ):
                with error_context(f"input {targets.text!r}"):
                    externals[targets.text] = _declaration(value)
            else:
                self._assignments.append(assignment)
        if externals.keys() != set(graph.parameters) or not graph.results:
            raise ModelError("the graph must have outputs, and an `external` for each input")
        self.inputs = {name: externals[name] for name in graph.parameters}
        self.outputs = graph.results
        self.optional_inputs: dict[str, Declaration] = {}
        self.declared_outputs: dict[str, Declaration] = {}
        self.metadata, self.aliases = dict[str, str](), dict[str, str]()
        axes = [
            (name, *axis)
            for name, item in self.inputs.items()
            for axis in enumerate(item.axes or ())
        ]
        # Each symbol is the size of the first axis that bears it.
        self._symbols = {
            size: (name, at) for name, at, size in reversed(axes) if isinstance(size, str)
        }

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        assignments, read = self._schedule(outputs)
        for fragment in self._called(assignments):
            read.update(names_in([*self._document.fragments[fragment].assignments]))
        return (read & self.inputs.keys()).union(
            self._symbols[name][0] for name in read & self._symbols.keys()
        )

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        assignments, _ = self._schedule(outputs)
        self._check_supported(assignments)
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        symbols = {
            symbol: inputs[name].shape[axis]
            for symbol, (name, axis) in self._symbols.items()
            if name in inputs and axis < len(inputs[name].shape)
        }
        scope = Scope(builder, self._document.fragments, symbols, self._read_variable)
        values = scope.run(
            assignments, {value.name: Term(builder, value) for value in graph.inputs}
        )
        for name in outputs:
            with error_context(f"the output {name!r}"):
                graph.outputs[name] = as_tensor(builder, values[name]).value
        remove_dead_code(graph)
        return graph

    def _schedule(self, outputs: Sequence[str]) -> tuple[list[Assignment], set[str]]:
        """The assignments that are needed, and the names that they take from outside."""
        needed, kept = set(outputs), []
        for assignment in reversed(self._assignments):
            targets, value = names_in(assignment.targets), assignment.value
            # Leaving out a write to a variable would change later runs.
            if not needed.isdisjoint(targets) or (
                isinstance(value, Call) and value.operator == "update"
            ):
                needed.difference_update(targets)
                needed.update(names_in(value))
                kept.append(assignment)
        known = dict.fromkeys(
            [*self.inputs, *names_in([item.targets for item in self._assignments])]
        )
        for name in outputs:
            if name not in known:
                if name in self.outputs:
                    raise ModelError(f"nothing produces the output {name!r}")
                raise unknown_name("tensor", name, known)
        return kept[::-1], needed

    def _callees(self, assignments: Sequence[Assignment]) -> Iterator[str]:
        for part in parts_of(assignments):
            if isinstance(part, Call):
                names = (part.operator, part.named.get("body"))
                yield from (
                    n for n in names if isinstance(n, str) and n in self._document.fragments
                )

    def _called(self, assignments: Sequence[Assignment]) -> list[str]:
        def survey(name: str) -> tuple[int, list[str]]:
            body = self._document.fragments[name].assignments
            return len(body), list(self._callees(body))

        return all_called(list(self._callees(assignments)), survey)

    def _check_supported(self, assignments: list[Assignment]) -> None:
        fragments = self._document.fragments
        inner = [a for name in self._called(assignments) for a in fragments[name].assignments]
        missing: dict[str, list[str]] = {}
        known = CONVERTERS.keys() | fragments.keys() | SIZE_FUNCTIONS
        for targets, value in [*assignments, *inner]:
            for part in parts_of(value):
                if isinstance(part, Call) and part.operator not in known:
                    missing.setdefault(repr(part.operator), []).extend(names_in(targets)[:1])
        if missing:
            raise missing_operators(missing)

    def _read_variable(self, label: str, name: str) -> np.ndarray:
        array = read_tensor(self._folder.read(f"{label}.dat"), f"{label}.dat")
        how = self._document.quantizations.get(name)
        return dequantized(array, how) if how is not None and array.dtype.kind in "iu" else array


def _declaration(call: Call) -> Declaration:
    def axis(size: Any) -> int | str | None:
        if isinstance(size, Name | Call):
            return size.text if isinstance(size, Name) else None
        if type(size) is not int or size < 0:
            raise ModelError(f"{size!r:.80} is not a size")
        return size

    shape = call.named["shape"] if "shape" in call.named else call.positional[0]
    dtype = element_type(call.named.get("datum_type", call.element or "scalar"))
    return Declaration(dtype, tuple(map(axis, shape)))
