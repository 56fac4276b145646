"""The time loop of an RNN, GRU or LSTM. A unit is the whole of it, for a tile of sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.base import dim
from emery.base.cells import Cell
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.jit.expr import Expr, Index, at_most, select
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.kernels.convention import Fault, Kernel, KernelCode
from emery.kernels.loops import Lanes, vectors
from emery.kernels.operations import OPERATIONS
from emery.kernels.tile import PART_DEPTH, Tile, tile_routine


@dataclass(frozen=True)
class Recurrence:
    """Operands: the gates' inputs, with strides over time and batch; the weights as
    [gate][panel][width][column]; peepholes or a GRU's inner bias; the sequences' lengths; all
    hidden states; and the current hidden state and memory, which hold their initial values.
    """

    cell: Cell
    times: Size
    batch: Size
    width: int
    gates: Shape
    has_extra: bool
    tile: Tile

    def generate(self, target: Target) -> Kernel:
        return _RecurrenceCode(self, target).generate()


class _Place(NamedTuple):
    """Some lanes of one sequence's state, and where its first gate's products for them lie."""

    row: Index
    lanes: Lanes
    products: Pointer


class _RecurrenceCode:
    def __init__(self, spec: Recurrence, target: Target) -> None:
        self.spec, self.cell, self.tile = spec, spec.cell, spec.tile
        self.code = code = KernelCode(target, [F32, F32, F32, I64, F32, F32, F32])
        self.inputs, self.weights, self.extra, self.lengths, *states = code.operands
        self.history, self.hidden, self.memory = states
        self.panels = -(-spec.width // self.tile.columns)
        self.gate_size = self.panels * self.tile.rows * self.tile.columns
        # Scratch memory holds each gate's products, tile by tile, and then a GRU's reset state.
        self.reset = code.scratch + self.cell.gate_count * self.gate_size
        self.row_table = code.stack_array(I64, self.tile.rows)

    def generate(self) -> Kernel:
        spec, code, gates = self.spec, self.code, self.cell.gate_count
        times, batch = code.size(spec.times), code.size(spec.batch)
        for unit in code.loop(code.end, code.begin):
            self.first = unit * self.tile.rows
            self.rows = at_most(batch - self.first, self.tile.rows)
            for row in code.loop(self.rows):
                length = self.lengths[self.first + row]
                code.fail_if(~length.is_index_below(times + 1), Fault.LENGTH, length, times)
            for turn in code.loop(times):
                self.time = times - 1 - turn if self.cell.backwards else turn
                self._step()
        cycles = spec.times * gates * self.gate_size * (spec.width + 40) // 16
        scratch = (gates + 1) * self.gate_size * F32.itemsize
        return code.kernel(
            "recurrence", dim.ceil_divide(spec.batch, self.tile.rows), cycles, scratch
        )

    def _step(self) -> None:
        code, cell, width = self.code, self.cell, self.spec.width
        resets_first = cell.kind == "GRU" and not cell.variant
        self._multiply(self.hidden + self.first * width, 0, cell.gate_count - resets_first)
        if resets_first:
            for at in self._places():
                reset = self._activated(0, self._gate(at, 1)) * self._load(at, self.hidden)
                at.lanes.store(self.reset + at.row * width, reset)
            self._multiply(self.reset, 2, 3)
        new_state = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}[cell.kind]
        for at in self._places():
            sequence = self.first + at.row
            runs = code.index(self.time) < self.lengths[sequence]
            new = new_state(at)
            for state, value in zip((self.hidden, self.memory), new, strict=False):
                at.lanes.store(state + sequence * width, select(runs, value, self._load(at, state)))
            row = self.time * code.size(self.spec.batch) + sequence
            at.lanes.store(self.history + row * width, select(runs, new[0], 0))

    def _multiply(self, left: Pointer, first_gate: int, end_gate: int) -> None:
        code, tile, width = self.code, self.tile, self.spec.width
        for row in code.loop(self.rows):
            self.row_table[row] = (left + row * width).address
        routine = tile_routine(code.target, tile, True, width > PART_DEPTH)
        for number in code.loop(end_gate * self.panels, first_gate * self.panels):
            panel = self.weights + number * width * tile.columns
            sums = code.scratch + number * tile.rows * tile.columns
            arguments = (self.rows, self.row_table, 0, 1, width, panel, tile.columns, sums)
            code.call_void(routine, *arguments, panel.address, 0)

    def _places(self) -> Iterator[_Place]:
        code, tile = self.code, self.tile
        for row in code.loop(self.rows):
            for lanes in vectors(code, self.spec.width):
                panel = lanes.start // tile.columns
                skipped = (panel * (tile.rows - 1) + row) * tile.columns
                yield _Place(row, lanes, code.scratch + skipped)

    def _load(self, at: _Place, state: Pointer) -> Expr:
        return at.lanes.load(state + (self.first + at.row) * self.spec.width)

    def _input(self, at: _Place, gate: int) -> Expr:
        per_time, per_sequence = map(self.code.size, self.spec.gates)
        start = self.time * per_time + (self.first + at.row) * per_sequence
        return at.lanes.load(self.inputs + (start + gate * self.spec.width))

    def _product(self, at: _Place, gate: int) -> Expr:
        return at.lanes.load(at.products + gate * self.gate_size)

    def _gate(self, at: _Place, gate: int) -> Expr:
        return self._input(at, gate) + self._product(at, gate)

    def _activated(self, number: int, x: Expr, is_clipped: bool = True) -> Expr:
        name, attributes = self.cell.activations[number]
        if is_clipped and (clip := self.cell.clip) is not None:
            x = OPERATIONS["Clip"].emit(x, *(self.code.constant(n, F32) for n in (-clip, clip)))
        return OPERATIONS[name].emit(x, **dict(attributes))

    def _plain(self, at: _Place) -> list[Expr]:
        return [self._activated(0, self._gate(at, 0))]

    def _gru(self, at: _Place) -> list[Expr]:
        update, recalled = self._activated(0, self._gate(at, 0)), self._product(at, 2)
        if self.cell.variant:
            recalled += at.lanes.load(self.extra) if self.spec.has_extra else 0
            recalled *= self._activated(0, self._gate(at, 1))
        new = self._activated(1, self._input(at, 2) + recalled)
        return [(1.0 - update) * new + update * self._load(at, self.hidden)]

    def _lstm(self, at: _Place) -> list[Expr]:
        def opening(gate: int, memory: Expr) -> Expr:
            x = self._gate(at, gate)
            if self.spec.has_extra:
                x += at.lanes.load(self.extra + gate * self.spec.width) * memory
            return self._activated(0, x)

        old = self._load(at, self.memory)
        enter = opening(0, old)
        keep = 1.0 - enter if self.cell.variant else opening(2, old)
        memory = keep * old + enter * self._activated(1, self._gate(at, 3))
        return [opening(1, memory) * self._activated(2, memory, is_clipped=False), memory]
