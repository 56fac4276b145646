"""The strip-mined kernel, which runs several kernels on one strip at a time, within a cache.

The inner kernels are ordinary ones, whose sizes and offsets use the symbols that index the strips.
A strip's temporaries are in the thread's scratch memory.

    for strip:                                  # one unit
        for inner kernel:
            if it is not hoisted, or the strip is the first of this call or of the last axis:
                evaluate its addresses and sizes for this strip
                call it for all its units
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import StridedLoop, axis_strides
from emery.base import dim
from emery.base.dim import Atom, Shape, Size
from emery.base.dtypes import BOOL, F32, I64, U8
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.executable.abi import FAULT_BUFFER
from emery.plan.kernel import Kernel

_ABSOLUTE = FAULT_BUFFER + 1  # A buffer at address zero, so that an offset is an address.


class OperandAddress(NamedTuple):
    """A byte offset into one of the outer operands, or into the temporaries for None."""

    operand: int | None
    offset: Size


class InnerKernel(NamedTuple):
    """A kernel that runs in each strip, and the addresses of its operands."""

    kernel: Kernel
    addresses: tuple[OperandAddress, ...]


@dataclass(frozen=True)
class StripMined:
    """Run kernels for each strip. The operands are the buffers that the inner kernels use.

    `symbols[i]` counts up to `counts[i]`, and no strip is larger than the first. The first
    `hoisted_count` kernels do not depend on the last axis, so strips along it share their results.
    """

    symbols: tuple[str, ...]
    counts: Shape
    operand_count: int
    temporary_bytes: Size
    inner: tuple[InnerKernel, ...]
    hoisted_count: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U8] * self.operand_count)
        code.skip_optimization()  # A strip's work is in the inner kernels.
        rank = len(self.counts)
        buffers = code.stack_array(I64, _ABSOLUTE + 1)
        buffers[FAULT_BUFFER], buffers[_ABSOLUTE] = code.fault_record.address, 0
        temporaries = code.scratch.to(U8)
        scratch = (temporaries + code.size(self.temporary_bytes)).to(F32)
        strips = StridedLoop(code, self.counts, [axis_strides(axis, rank) for axis in range(rank)])
        is_first = code.variable(code.constant(1, BOOL))
        for indices in strips.iterate(code.begin, code.end):
            runs_hoisted = is_first.value | code.index(indices[-1]).eq(0)
            is_first.value = code.constant(0, BOOL)
            sizes = _SizeEmitter(code, dict(zip(self.symbols, indices, strict=True)))
            for position, (kernel, addresses) in enumerate(self.inner):
                words: list[Index] = []
                for operand, offset in addresses:
                    start = temporaries if operand is None else code.operands[operand]
                    words += [_ABSOLUTE, (start + sizes.emit(offset)).address]
                words += map(sizes.emit, kernel.sizes)
                arguments = code.stack_array(I64, len(words))
                units = code.index(sizes.emit(kernel.units))
                for word_index, word in enumerate(words):
                    arguments[word_index] = word
                with code.if_((units > 0) & (runs_hoisted if position < self.hoisted_count else 1)):
                    code.call_void(kernel.routine, arguments, buffers, 0, units, scratch)
        first = dict.fromkeys(self.symbols, 0)
        kernels = [inner.kernel for inner in self.inner]
        cycles = dim.substitute(sum(kernel.units * kernel.unit_cycles for kernel in kernels), first)
        inner_scratch = dim.maximum(
            *(dim.substitute(kernel.scratch_bytes, first) for kernel in kernels)
        )
        return code.kernel("strips", strips.count, cycles, self.temporary_bytes + inner_scratch)


class _SizeEmitter:
    """Emits the evaluation of sizes that depend on the strip's indices."""

    def __init__(self, code: KernelBuilder, indices: Mapping[str, Index]) -> None:
        self._code, self._indices = code, indices
        self._atoms: dict[Atom, Index] = {}

    def emit(self, size: Size) -> Index:
        if dim.symbols_of([size]).isdisjoint(self._indices):
            return self._code.size(size)
        terms = dim.terms_of(size).items()
        return sum(math.prod(map(self._atom, atoms), start=factor) for atoms, factor in terms)

    def _atom(self, atom: Atom) -> Any:
        if atom.text in self._indices:
            return self._indices[atom.text]
        if atom.kind == "symbol" or dim.symbols_of(atom.operands).isdisjoint(self._indices):
            return self._code.size(dim.from_atom(atom))
        if atom not in self._atoms:
            operands = (self._code.index(self.emit(size)) for size in atom.operands)
            self._atoms[atom] = functools.reduce(_ATOM_FUNCTIONS[atom.kind], operands)
        return self._atoms[atom]


def _floor_quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Floor division by a divisor that is not negative. A divisor of zero gives zero."""
    sign = dividend >> 63  # For a negative x, the floor of x / d is ~(~x // d).
    return select(divisor > 0, (dividend ^ sign) // maximum(divisor, 1) ^ sign, 0)


_ATOM_FUNCTIONS = {
    "divide": _floor_quotient,
    "min": minimum,
    "max": maximum,
    "broadcast": lambda a, b: select(a.eq(1), b, a),
}
