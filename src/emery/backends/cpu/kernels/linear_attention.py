"""The recurrence of linear attention, in which each column of a state evolves independently.

for sequence, head, block of columns:           # one unit, whose state stays in the L1 cache
    for time:
        delta = rate * (value - retrieved)
        for row:
            state[row] = decay[row] * state[row] + key[row] * delta
            output += query[row] * state[row]
            retrieved += next decay[row] * next key[row] * state[row]
"""

from collections.abc import Callable
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, known_divisor
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

# The strides of an operand, by sequence, group of heads, head in its group, time and row.
Strides = tuple[Size, Size, Size, Size, Size]


@dataclass(frozen=True)
class LinearAttention:
    """Operands: those that `strides` names, in its order.

    They are "query", "key", "value", "output" and "final", and any of "initial", "decay" (factors,
    not logarithms), "rate" and "states". Columns are contiguous. Each head has `queries` queries.
    """

    heads: tuple[Size, int, int]  # Sequences, groups, and the heads of a group.
    length: Size
    key_size: Size
    value_size: Size
    queries: int
    strides: tuple[tuple[str, Strides], ...]
    scale: float

    def generate(self, target: Target) -> Kernel:
        strides = dict(self.strides)
        code = KernelBuilder(target, [F32] * len(strides))
        vectors = tuning.VECTOR_UNROLL
        if isinstance(self.value_size, int):
            vectors = max(min(vectors, dim.ceil_divide(self.value_size, target.lanes)), 1)
        span = vectors * target.lanes
        shape = (*self.heads, dim.ceil_divide(self.value_size, span))
        outer = [*((*row[:3], 0) for row in strides.values()), axis_strides(3, 4, span)]
        units = StridedLoop(code, shape, outer)
        for *offsets, column in units.iterate(code.begin, code.end):
            bases = dict(zip(strides, map(Pointer.__add__, code.operands, offsets), strict=True))
            block = [self._lanes(code, column + i * target.lanes, span) for i in range(vectors)]
            self._run(code, bases, block)
        cycles = (self.length * (1 + self.queries) + 2) * self.key_size * vectors
        scratch_bytes = self.key_size * span * F32.itemsize
        return code.kernel("linear_attention", units.count, cycles, scratch_bytes)

    def _lanes(self, code: KernelBuilder, start: Index, span: int) -> Lanes:
        width = code.target.lanes
        if known_divisor(self.value_size) % span == 0:
            return Lanes(code, start, width)
        return Lanes(code, start, width, code.iota(width) < code.size(self.value_size) - start)

    def _run(self, code: KernelBuilder, bases: dict[str, Pointer], block: list[Lanes]) -> None:
        """Take one block of one head's state through all the time steps."""
        strides, length, width = dict(self.strides), code.size(self.length), code.target.lanes
        key_size, zero = code.size(self.key_size), code.constant(0, F32, width)

        def at(name: str, time: Index, row: Index = 0) -> Pointer:
            time_stride, row_stride = map(code.size, strides[name][3:])
            return bases[name] + (time * time_stride + row * row_stride)

        def scalar(name: str, time: Index, row: Index = 0) -> Expr:
            return at(name, time, row).load() if name in bases else code.constant(1, F32)

        def state_row(row: Index) -> list[Pointer]:
            return [code.scratch + (row * len(block) + i) * width for i in range(len(block))]

        def multiply(factor: Callable[[Index], Expr]) -> list[Expr]:
            """Multiply the state by a row vector."""
            sums = [code.variable(zero) for _ in block]
            for row in code.loop(key_size):
                number = factor(row)
                for total, cell in zip(sums, state_row(row), strict=True):
                    total.value = fma(number, cell.load(width), total.value)
            return [total.value for total in sums]

        def decayed_key(time: Index, row: Index) -> Expr:
            return scalar("decay", time, row) * scalar("key", time, row)

        def store_output(time: Index, query: Index, sums: list[Expr]) -> None:
            for lanes, total in zip(block, sums, strict=True):
                lanes.store(at("output", time, query), total * self.scale)

        def store_state(name: str, time: Index) -> None:
            for row in code.loop(key_size):
                for lanes, cell in zip(block, state_row(row), strict=True):
                    lanes.store(at(name, time, row), cell.load(width))

        for row in code.loop(key_size):
            for lanes, cell in zip(block, state_row(row), strict=True):
                cell.store(lanes.load(at("initial", 0, row)) if "initial" in bases else zero)
        retrieves = "rate" in bases
        retrieved = [code.variable(zero) for _ in block]
        for _ in code.loop(minimum(length, 1)) if retrieves else ():
            for total, first in zip(retrieved, multiply(lambda i: decayed_key(0, i)), strict=True):
                total.value = first
        for time in code.loop(length):
            deltas = [
                scalar("rate", time) * (lanes.load(at("value", time)) - total.value)
                for lanes, total in zip(block, retrieved, strict=True)
            ]
            outputs, following = [code.variable(zero) for _ in block], minimum(time + 1, length - 1)
            for total in retrieved:
                total.value = zero
            for row in code.loop(key_size):
                decay, key, query = (scalar(name, time, row) for name in ("decay", "key", "query"))
                next_key = decayed_key(following, row)
                for i, cell in enumerate(state_row(row)):
                    cell.store(new := fma(key, deltas[i], cell.load(width) * decay))
                    outputs[i].value = fma(query, new, outputs[i].value)
                    if retrieves:
                        retrieved[i].value = fma(next_key, new, retrieved[i].value)
            store_output(time, 0, [total.value for total in outputs])
            for other in code.loop(self.queries, 1):
                row_of_query = at("query", time, other * key_size)
                store_output(time, other, multiply(row_of_query.__getitem__))
            if "states" in bases:
                store_state("states", time)
        store_state("final", 0)
