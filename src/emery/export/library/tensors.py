"""The caller's inputs and outputs: read their shapes, tell their sizes, and check their memory."""

import functools
from collections.abc import Container, Mapping
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64, U8
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.codegen.target import Target
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextCode, Layout
from emery.export.library.records import Input, Output, Status
from emery.export.library.sizes import Symbols, evaluate
from emery.ir.types import Type
from emery.plan.views import Buffer


class Signature(NamedTuple):
    """In the order of the caller's arrays."""

    inputs: dict[str, Type]
    outputs: dict[str, Type]


def byte_count(tensor: Type | Buffer) -> Size:
    return dim.product(tensor.shape) * tensor.dtype.itemsize


class CallCode(ContextCode):
    """call(error, context, inputs, outputs, whether only the outputs' sizes are wanted)"""

    def __init__(self, layout: Layout, signature: Signature) -> None:
        super().__init__(layout)
        self.signature = signature
        self._inputs, self._outputs = self.pointer_parameter(I64), self.pointer_parameter(I64)
        self._wants_sizes = self.integer_parameter().ne(0)

    def input_shapes(self, needed: Container[str]) -> dict[str, list[Expr]]:
        shapes = {}
        for name, type_, record in self._input_records(needed):
            label, rank = self.text(f"input {name!r} ({type_})"), len(type_.shape)
            self.attempt(_check_shape(self.target), label, record, rank)
            shapes[name] = [record[Input.SHAPE + axis] for axis in range(rank)]
        return shapes

    def tell_sizes(self, ports: Mapping[str, Buffer], symbols: Symbols) -> None:
        """Outputs that are not among `ports` are empty. Leaves if no more is wanted."""
        sizes = (size for port in ports.values() for size in (port.nbytes, *port.shape))
        values = iter(evaluate(self, symbols, sizes))
        for name, type_, record in self._output_records():
            stated = [size if isinstance(size, int) else 0 for size in type_.shape]
            record[Output.BYTES] = next(values) if name in ports else 0
            record[Output.RANK] = len(stated)
            for axis, size in enumerate(stated):
                record[Output.SHAPE + axis] = next(values) if name in ports else size
        with self.if_(self._wants_sizes):
            self.ret(int(Status.OK))

    def input_memory(self, needed: Container[str], symbols: Symbols) -> dict[str, Pointer]:
        records, memory = self._input_records(needed), {}
        sizes = evaluate(self, symbols, (byte_count(type_) for _, type_, _ in records))
        for (name, type_, record), size in zip(records, sizes, strict=True):
            self.fail_if(
                record[Input.BYTES].ne(size),
                Status.BAD_ARGUMENT,
                *(f"input {name!r} ({type_}) takes ", size, " bytes in this shape, but has "),
                record[Input.BYTES],
            )
            memory[name] = self._memory(f"input {name!r}", type_, record, size)
        return memory

    def output_memory(self) -> dict[str, Pointer]:
        """After `tell_sizes`."""
        memory = {
            name: self._memory(f"output {name!r}", type_, record, record[Output.CAPACITY])
            for name, type_, record in self._output_records()
        }
        counts = map(len, self.signature)
        self.attempt(_check_apart(self.target), self._inputs, self._outputs, *counts)
        return memory

    def _memory(self, label: str, type_: Type, record: Pointer, room: Index) -> Pointer:
        self.attempt(
            _check_memory(self.target), self.text(label), record, room, type_.dtype.itemsize
        )
        return self.pointer(record[Input.DATA], U8)

    def _input_records(self, needed: Container[str]) -> list[tuple[str, Type, Pointer]]:
        listed = enumerate(self.signature.inputs.items())
        return [(n, t, self._inputs + at * Input.WORDS) for at, (n, t) in listed if n in needed]

    def _output_records(self) -> list[tuple[str, Type, Pointer]]:
        listed = enumerate(self.signature.outputs.items())
        return [(name, type_, self._outputs + at * Output.WORDS) for at, (name, type_) in listed]


@functools.cache
def _check_shape(target: Target) -> Routine:
    """check(error, label, input, rank)"""
    code = FallibleBuilder(target)
    label, record = code.pointer_parameter(U8), code.pointer_parameter(I64)
    rank, given = code.integer_parameter(), record[Input.RANK]
    code.fail_if(given.ne(rank), Status.BAD_SIZES, label, " has ", rank, " axes, not ", given)
    for axis in code.loop(rank):
        size = record[axis + Input.SHAPE]
        code.fail_if(size < 0, Status.BAD_SIZES, label, " cannot have an axis of size ", size)
    return code.succeed("check_shape")


@functools.cache
def _check_memory(target: Target) -> Routine:
    """check(error, label, input or output, the bytes that it has room for, those of an element)"""
    code, bad = FallibleBuilder(target), Status.BAD_ARGUMENT
    label, record = code.pointer_parameter(U8), code.pointer_parameter(I64)
    room, element = code.integer_parameter(), code.integer_parameter()
    data, size = record[Output.DATA], record[Output.BYTES]
    with code.if_(size > 0):
        code.fail_if(data.eq(0), bad, "the data of ", label, " is null")
        code.fail_if(
            room.in_range(size),
            bad,
            label,
            " needs ",
            size,
            " bytes, but has room for ",
            room,
        )
        code.fail_if(
            (data % element).ne(0), bad, "the data of ", label, " is not aligned to its elements"
        )
    return code.succeed("check_memory")


@functools.cache
def _check_apart(target: Target) -> Routine:
    """check(error, inputs or null, outputs, the count of each)"""
    code = FallibleBuilder(target)
    inputs, outputs = code.pointer_parameter(I64), code.pointer_parameter(I64)
    input_count, output_count = code.integer_parameter(), code.integer_parameter()
    for number in code.loop(output_count):
        output = outputs + number * Output.WORDS
        for kind, records, words, count in (
            ("input", inputs, Input.WORDS, select(inputs.address.ne(0), input_count, 0)),
            ("output", outputs, Output.WORDS, code.index(number)),
        ):
            for position in code.loop(count):
                other = records + position * words
                start = maximum(output[Output.DATA], other[Output.DATA])
                end = minimum(*(r[Output.DATA] + r[Output.BYTES] for r in (output, other)))
                message = "output ", number, f" shares memory with {kind} ", position
                code.fail_if(start < end, Status.BAD_ARGUMENT, *message)
    return code.succeed("check_apart")
