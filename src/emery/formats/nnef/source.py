"""The `Source` of an NNEF model."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from emery.base.errors import (
    ModelError,
    UnsupportedOperatorError,
    error_context,
    unknown_name_error,
)
from emery.base.guards import ShapeGuards
from emery.base.types import Type
from emery.formats.checks import reachable_functions, unsupported_operators_error
from emery.formats.files import MappedFiles, decode_text
from emery.formats.folders import Folder
from emery.formats.nnef.khronos import NotStandardError, parse_standard
from emery.formats.nnef.kv_caches import expose_kv_caches
from emery.formats.nnef.operators import CONVERTERS, as_tensor, element_type
from emery.formats.nnef.scope import SIZE_FUNCTIONS, NnefScope
from emery.formats.nnef.symbols import bind_symbols, find_symbols
from emery.formats.nnef.syntax import Assignment, Document, Invocation, Name, names_in, walk
from emery.formats.nnef.tensors import PackedTensor, dequantize, read_tensor
from emery.formats.nnef.tract_dialect import is_tract_dialect, parse_tract_dialect
from emery.formats.source import Declaration
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops import OPERATORS
from emery.ops.terms import Term

_QUANTIZATION_FILE = "graph.quant"
_EXTERNALS = ("external", "tract_core_external")


def _parse(contents: memoryview, folder: Folder) -> Document:
    try:
        text, has_quant = decode_text(contents), folder.has(_QUANTIZATION_FILE)
        quant = decode_text(folder.read(_QUANTIZATION_FILE)) if has_quant else None
    except UnicodeError as error:
        raise ModelError(f"the NNEF model's text is not UTF-8: {error}") from None
    if is_tract_dialect(text):
        if quant:
            raise UnsupportedOperatorError("tract's quantized tensors are not supported")
        return parse_tract_dialect(text)
    try:
        return parse_standard(text, quant, CONVERTERS)
    except NotStandardError as error:
        problem = str(error)
    if quant:
        raise ModelError(problem)
    try:  # tract does not need its dialect to be declared.
        return parse_tract_dialect(text)
    except ModelError as error:
        raise ModelError(f"{problem}; and in tract's dialect, {error}") from None


class NnefSource:
    """An NNEF model, in the standard syntax or in tract's dialect."""

    def __init__(self, contents: memoryview, folder: Folder, files: MappedFiles) -> None:
        self._document = expose_kv_caches(_parse(contents, folder))
        self._folder, self.files = folder, files
        graph = self._document.graph
        self._assignments = []
        externals = {}
        for assignment in graph.assignments:
            targets, value = assignment
            if (
                isinstance(targets, Name)
                and isinstance(value, Invocation)
                and value.operator in _EXTERNALS
            ):
                externals[targets.text] = value
            else:
                self._assignments.append(assignment)
        if externals.keys() != set(graph.parameters) or not graph.results:
            raise ModelError("the graph must have outputs, and an `external` for each input")
        self.inputs: dict[str, Declaration] = {}
        for name in graph.parameters:
            with error_context(f"input {name!r}"):
                self.inputs[name] = _declaration(externals[name])
        self.outputs = graph.results
        self.optional_inputs: dict[str, Declaration] = {}
        self.declared_outputs: dict[str, Declaration] = {}
        self.metadata: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self._symbols = find_symbols({name: _shape(externals[name]) for name in self.inputs})

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        assignments, read = self._schedule(outputs)
        for fragment in self._reachable_fragments(assignments):
            read.update(names_in([*self._document.fragments[fragment].assignments]))
        return (read & self.inputs.keys()).union(
            *(self._symbols[name].inputs for name in read & self._symbols.keys())
        )

    def read_all_files(self) -> None:
        # Any text that a call is given may be the label of a variable.
        bodies = (fragment.assignments for fragment in self._document.fragments.values())
        for part in walk([*self._assignments, *itertools.chain.from_iterable(bodies)]):
            if isinstance(part, Invocation):
                for label in (*part.positional, *part.named.values()):
                    with contextlib.suppress(ModelError):
                        if isinstance(label, str) and self._folder.has(f"{label}.dat"):
                            self._folder.read(f"{label}.dat")

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        assignments, _ = self._schedule(outputs)
        self._check_supported(assignments)
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        scope = NnefScope(builder, self._document.fragments, {}, self._read_variable)
        bind_symbols(self._symbols, inputs, scope)
        values = scope.run(
            assignments, {value.name: Term(builder, value) for value in graph.inputs}
        )
        for name in outputs:
            with error_context(f"the output {name!r}"):
                graph.outputs[name] = as_tensor(builder, values[name]).value
        remove_dead_code(graph)
        return graph

    def _schedule(self, outputs: Sequence[str]) -> tuple[list[Assignment], set[str]]:
        """Return the assignments that `outputs` need, and the free names that those read."""
        needed, scheduled = set(outputs), []
        for assignment in reversed(self._assignments):
            targets, value = names_in(assignment.targets), assignment.value
            # Keep `update`, so that it is reported as unsupported instead of being dropped.
            if not needed.isdisjoint(targets) or (
                isinstance(value, Invocation) and value.operator == "update"
            ):
                needed.difference_update(targets)
                needed.update(names_in(value))
                scheduled.append(assignment)
        known = dict.fromkeys(
            [*self.inputs, *names_in([item.targets for item in self._assignments])]
        )
        for name in outputs:
            if name not in known:
                if name in self.outputs:
                    raise ModelError(f"nothing produces the output {name!r}")
                raise unknown_name_error("tensor", name, known)
        return scheduled[::-1], needed

    def _callees(self, assignments: Sequence[Assignment]) -> Iterator[str]:
        """Yield the fragments that `assignments` invoke directly, or as the body of a scan."""
        for part in walk(assignments):
            if isinstance(part, Invocation):
                names = (part.operator, part.named.get("body"))
                yield from (
                    n for n in names if isinstance(n, str) and n in self._document.fragments
                )

    def _reachable_fragments(self, assignments: Sequence[Assignment]) -> list[str]:
        def scan(name: str) -> tuple[int, list[str]]:
            body = self._document.fragments[name].assignments
            return len(body), list(self._callees(body))

        return reachable_functions(list(self._callees(assignments)), scan)

    def _check_supported(self, assignments: list[Assignment]) -> None:
        fragments = self._document.fragments
        inner = [
            a
            for name in self._reachable_fragments(assignments)
            for a in fragments[name].assignments
        ]
        missing: dict[str, list[str]] = {}
        known = CONVERTERS.keys() | fragments.keys() | SIZE_FUNCTIONS
        for targets, value in [*assignments, *inner]:
            for part in walk(value):
                if isinstance(part, Invocation) and part.operator not in known:
                    missing.setdefault(repr(part.operator), []).extend(names_in(targets)[:1])
        if missing:
            raise unsupported_operators_error(missing)

    def _read_variable(self, label: str, name: str) -> np.ndarray | PackedTensor:
        array = read_tensor(self._folder.read(f"{label}.dat"), f"{label}.dat")
        qparams = self._document.quantizations.get(name)
        return (
            dequantize(array, qparams)
            if qparams is not None and isinstance(array, np.ndarray) and array.dtype.kind in "iu"
            else array
        )


def _shape(external: Invocation) -> Any:
    return external.named["shape"] if "shape" in external.named else external.positional[0]


def _declaration(invocation: Invocation) -> Declaration:
    """Return the type that an `external` declares."""

    def axis(size: Any) -> int | str | None:
        if isinstance(size, Name | Invocation):
            return size.text if isinstance(size, Name) else None
        if type(size) is not int or size < 0:
            raise ModelError(f"{size!r:.80} is not a size")
        return size

    dtype = element_type(invocation.named.get("datum_type", invocation.type_name or "scalar"))
    return Declaration(dtype, tuple(map(axis, _shape(invocation))))
