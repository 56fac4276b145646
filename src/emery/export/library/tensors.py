"""Generate code that reads the caller's shapes, reports output sizes, and checks tensor memory."""

import functools
from collections.abc import Container, Mapping
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64, U8
from emery.base.target import Target
from emery.base.types import Type
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.executable.model import Signature
from emery.export.library.c_structs import InputWord, OutputWord, Status
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextBuilder, ContextLayout
from emery.export.library.sizes import Symbols, evaluate, run_sizes
from emery.plan.views import Buffer


class LibrarySignature(NamedTuple):
    """The types of a library's inputs and outputs, in the order of the caller's arrays."""

    inputs: dict[str, Type]
    outputs: dict[str, Type]


def byte_count(tensor: Type | Buffer) -> Size:
    return dim.product(tensor.shape) * tensor.dtype.itemsize


class CallBuilder(ContextBuilder):
    """Builds a call of the model: `call(error, context, inputs, outputs, only_sizes)`."""

    def __init__(self, layout: ContextLayout, signature: LibrarySignature) -> None:
        super().__init__(layout)
        self.signature = signature
        self._inputs, self._outputs = self.pointer_parameter(I64), self.pointer_parameter(I64)
        self._only_sizes = self.integer_parameter().ne(0)

    def input_shapes(self, needed: Container[str]) -> dict[str, list[Expr]]:
        """Emit code that checks and reads the shapes of the `needed` inputs."""
        shapes = {}
        for name, type_, record in self._input_records(needed):
            label, rank = self.text(f"input {name!r} ({type_})"), len(type_.shape)
            self.call_checked(_check_shape_routine(self.target), label, record, rank)
            shapes[name] = [record[InputWord.SHAPE + axis] for axis in range(rank)]
        return shapes

    def bind_symbols(
        self, signature: Signature, shapes: Mapping[str, list[Expr]]
    ) -> dict[str, Expr]:
        """Emit a run of the binder on the inputs' shapes, and return the symbols' values."""
        axes = [size for name in signature.input_types for size in shapes[name]]
        return dict(
            zip(signature.symbols, run_sizes(self, signature.binder, {}, axes), strict=True)
        )

    def report_sizes(self, ports: Mapping[str, Buffer], symbols: Symbols) -> None:
        """Emit code that writes the outputs' shapes and bytes, and returns if `only_sizes` is set.

        Outputs that are not among `ports` are empty.
        """
        sizes = (size for port in ports.values() for size in (port.nbytes, *port.shape))
        values = iter(evaluate(self, symbols, sizes))
        for name, type_, record in self._output_records():
            stated = [size if isinstance(size, int) else 0 for size in type_.shape]
            record[OutputWord.BYTES] = next(values) if name in ports else 0
            record[OutputWord.RANK] = len(stated)
            for axis, size in enumerate(stated):
                record[OutputWord.SHAPE + axis] = next(values) if name in ports else size
        with self.if_(self._only_sizes):
            self.ret(int(Status.OK))

    def input_memory(self, needed: Container[str], symbols: Symbols) -> dict[str, Pointer]:
        """Emit checks of the `needed` inputs' memory, and return pointers to it."""
        records, memory = self._input_records(needed), {}
        sizes = evaluate(self, symbols, (byte_count(type_) for _, type_, _ in records))
        for (name, type_, record), size in zip(records, sizes, strict=True):
            self.fail_if(
                record[InputWord.BYTES].ne(size),
                Status.BAD_ARGUMENT,
                *(f"input {name!r} ({type_}) takes ", size, " bytes in this shape, but has "),
                record[InputWord.BYTES],
            )
            memory[name] = self._checked_memory(f"input {name!r}", type_, record, size)
        return memory

    def output_memory(self) -> dict[str, Pointer]:
        """Emit checks of the outputs' memory, after `report_sizes`, and return pointers to it."""
        memory = {
            name: self._checked_memory(
                f"output {name!r}", type_, record, record[OutputWord.CAPACITY]
            )
            for name, type_, record in self._output_records()
        }
        counts = map(len, self.signature)
        self.call_checked(
            _check_no_overlap_routine(self.target), self._inputs, self._outputs, *counts
        )
        return memory

    def _checked_memory(self, label: str, type_: Type, record: Pointer, capacity: Index) -> Pointer:
        self.call_checked(
            _check_memory_routine(self.target),
            self.text(label),
            record,
            capacity,
            type_.dtype.itemsize,
        )
        return self.pointer(record[InputWord.DATA], U8)

    def _input_records(self, needed: Container[str]) -> list[tuple[str, Type, Pointer]]:
        listed = enumerate(self.signature.inputs.items())
        return [
            (n, t, self._inputs + index * InputWord.WORDS)
            for index, (n, t) in listed
            if n in needed
        ]

    def _output_records(self) -> list[tuple[str, Type, Pointer]]:
        listed = enumerate(self.signature.outputs.items())
        return [
            (name, type_, self._outputs + index * OutputWord.WORDS)
            for index, (name, type_) in listed
        ]


@functools.cache
def _check_shape_routine(target: Target) -> Routine:
    """Generate `check_shape(error, label, input, rank)`."""
    code = FallibleBuilder(target)
    label, record = code.pointer_parameter(U8), code.pointer_parameter(I64)
    rank, given = code.integer_parameter(), record[InputWord.RANK]
    code.fail_if(given.ne(rank), Status.BAD_SIZES, label, " has ", rank, " axes, not ", given)
    for axis in code.loop(rank):
        size = record[axis + InputWord.SHAPE]
        code.fail_if(size < 0, Status.BAD_SIZES, label, " cannot have an axis of size ", size)
    return code.finish_ok("check_shape")


@functools.cache
def _check_memory_routine(target: Target) -> Routine:
    """Generate `check_memory(error, label, input or output, capacity, element_bytes)`."""
    code, bad = FallibleBuilder(target), Status.BAD_ARGUMENT
    label, record = code.pointer_parameter(U8), code.pointer_parameter(I64)
    capacity, element_bytes = code.integer_parameter(), code.integer_parameter()
    data, size = record[OutputWord.DATA], record[OutputWord.BYTES]
    with code.if_(size > 0):
        code.fail_if(data.eq(0), bad, "the data of ", label, " is null")
        code.fail_if(
            capacity.in_range(size),
            bad,
            label,
            " needs ",
            size,
            " bytes, but has room for ",
            capacity,
        )
        code.fail_if(
            (data % element_bytes).ne(0),
            bad,
            "the data of ",
            label,
            " is not aligned to its elements",
        )
    return code.finish_ok("check_memory")


@functools.cache
def _check_no_overlap_routine(target: Target) -> Routine:
    """Generate the check that no output overlaps an input or another output.

    Its parameters are the error record, the inputs or null, the outputs, and the count of each.
    """
    code = FallibleBuilder(target)
    inputs, outputs = code.pointer_parameter(I64), code.pointer_parameter(I64)
    input_count, output_count = code.integer_parameter(), code.integer_parameter()
    for number in code.loop(output_count):
        output = outputs + number * OutputWord.WORDS
        for kind, records, words, count in (
            ("input", inputs, InputWord.WORDS, select(inputs.address.ne(0), input_count, 0)),
            ("output", outputs, OutputWord.WORDS, code.index(number)),
        ):
            for position in code.loop(count):
                other = records + position * words
                start = maximum(output[OutputWord.DATA], other[OutputWord.DATA])
                end = minimum(*(r[OutputWord.DATA] + r[OutputWord.BYTES] for r in (output, other)))
                message = "output ", number, f" shares memory with {kind} ", position
                code.fail_if(start < end, Status.BAD_ARGUMENT, *message)
    return code.finish_ok("check_apart")
