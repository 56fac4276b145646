"""The time steps of an RNN, GRU or LSTM, for a tile of sequences and a panel of the state at once.

A unit is the whole time loop of a tile. If the layer is `stepwise`, the plan has the loop instead,
and a unit is one panel in one turn of it, so that each thread keeps its own weights cached.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, vector_block_loop
from emery.backends.cpu.kernels.packing import panel_columns
from emery.backends.cpu.microkernels.gemm import K_CHUNK, RegisterTile, gemm_microkernel
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.base.rnn_cell import RnnCell
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Fault, Kernel


@dataclass(frozen=True)
class Recurrence:
    """Operands: the gates' inputs, with strides over time and batch; the weights as
    [panel][gate][width][column]; peepholes or a GRU's inner bias; the sequences' lengths; all
    hidden states; two hidden states that take turns, and the memory, which hold their initial
    values; and if `stepwise`, the number of the turn.
    """

    cell: RnnCell
    time_steps: Size
    batch: Size
    hidden_size: int
    gate_strides: Shape
    has_extra: bool
    tile: RegisterTile
    is_stepwise: bool

    def generate(self, target: Target) -> Kernel:
        return _RecurrenceGenerator(self, target).generate()


class _StateLanes(NamedTuple):
    """Some lanes of one sequence's state, and where its first gate's products for them lie."""

    row: Index
    lanes: Lanes
    products: Pointer


def _zigzag(turn: Expr, number: Index, begin: Index, end: Index) -> Expr:
    """Odd turns go backwards, and so start with the weights that are still cached."""
    return select((turn & 1).eq(0), number, begin + end - 1 - number)


class _RecurrenceGenerator:
    def __init__(self, spec: Recurrence, target: Target) -> None:
        self.spec, self.cell, self.tile = spec, spec.cell, spec.tile
        dtypes = [F32, F32, F32, I64, F32, F32, F32, *[I64] * spec.is_stepwise]
        self.code = code = KernelBuilder(target, dtypes)
        self.inputs, self.weights, self.extra, self.lengths = code.operands[:4]
        self.history, self.both_hidden, self.memory = code.operands[4:7]
        self.panels = -(-spec.hidden_size // self.tile.nr)
        self.gate_size = self.tile.mr * self.tile.nr
        self.products = code.stack_array(F32, self.cell.gate_count * self.gate_size)
        self.row_table = code.stack_array(I64, self.tile.mr)

    def generate(self) -> Kernel:
        spec, code, tile = self.spec, self.code, self.tile
        tiles = dim.ceil_divide(spec.batch, tile.mr)
        vectors = self.cell.gate_count * tile.vectors * (dim.minimum(spec.batch, tile.mr) + 1)
        panel_cycles = vectors * (spec.hidden_size + 40)
        if spec.is_stepwise:
            turn, units = code.operands[7][0], StridedLoop(code, (self.panels, tiles), [(1, 0), (0, 1)])
            for number in code.loop(code.end, code.begin):
                panel, sequences = units.offsets(_zigzag(turn, number, code.begin, code.end))
                self._take_sequences(sequences)
                self._take_turn(turn)
                self._update(panel)
            return code.kernel("recurrence", units.count, panel_cycles)
        for sequences in code.loop(code.end, code.begin):
            self._take_sequences(sequences)
            for count in code.loop(code.size(spec.time_steps)):
                self._take_turn(count)
                for panel in code.loop(self.panels if self.cell.resets_first else 0):
                    self._reset(panel)
                for panel in code.loop(self.panels):
                    self._update(_zigzag(code.index(count), panel, 0, self.panels))
        reset_bytes = tile.mr * spec.hidden_size * F32.itemsize
        return code.kernel(
            "recurrence", tiles, spec.time_steps * self.panels * panel_cycles, reset_bytes
        )

    def _take_sequences(self, number: Index) -> None:
        code, times = self.code, self.code.size(self.spec.time_steps)
        self.first = number * self.tile.mr
        self.rows = minimum(code.size(self.spec.batch) - self.first, self.tile.mr)
        for row in code.loop(self.rows):
            length = self.lengths[self.first + row]
            code.fail_if(~length.in_range(times + 1), Fault.LENGTH, length, times)

    def _take_turn(self, turn: Index) -> None:
        size = self.code.size(self.spec.batch * self.spec.hidden_size)
        self.time = self.code.size(self.spec.time_steps) - 1 - turn if self.cell.is_reverse else turn
        self.hidden, self.next_hidden = (self.both_hidden + (turn + n & 1) * size for n in (0, 1))

    def _reset(self, panel: Index) -> None:
        """Scratch memory gets the hidden state, times a GRU's reset gate."""
        self._multiply(self.hidden + self.first * self.spec.hidden_size, panel, 1, 2)
        for at in self._places(panel):
            reset = self._activated(0, self._gate(at, 1)) * self._load(at, self.hidden)
            at.lanes.store(self.code.scratch + at.row * self.spec.hidden_size, reset)

    def _update(self, panel: Index) -> None:
        code, cell, width = self.code, self.cell, self.spec.hidden_size
        hidden_gates = 1 if cell.resets_first else cell.gate_count
        self._multiply(self.hidden + self.first * width, panel, 0, hidden_gates)
        if cell.resets_first:
            self._multiply(code.scratch, panel, 2, 3)
        new_state = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}[cell.kind]
        states = (self.hidden, self.next_hidden), (self.memory, self.memory)
        for at in self._places(panel):
            sequence = self.first + at.row
            runs = code.index(self.time) < self.lengths[sequence]
            new = new_state(at)
            for (old, place), value in zip(states, new, strict=False):
                at.lanes.store(place + sequence * width, select(runs, value, self._load(at, old)))
            row = self.time * code.size(self.spec.batch) + sequence
            at.lanes.store(self.history + row * width, select(runs, new[0], 0))

    def _multiply(self, left: Pointer, panel: Index, first_gate: int, end_gate: int) -> None:
        code, tile, width = self.code, self.tile, self.spec.hidden_size
        for row in code.loop(self.rows):
            self.row_table[row] = (left + row * width).address
        routine = gemm_microkernel(code.target, tile, True, width > K_CHUNK)
        for gate in code.loop(end_gate, first_gate):
            weights = self.weights + (panel * self.cell.gate_count + gate) * width * tile.nr
            sums = self.products + gate * self.gate_size
            arguments = (self.rows, self.row_table, 0, 1, width, weights, tile.nr, sums)
            code.call_void(routine, *arguments, weights.address, 0, 0, 0)

    def _places(self, panel: Index) -> Iterator[_StateLanes]:
        code, tile, first = self.code, self.tile, panel * self.tile.nr
        columns = panel_columns(code, self.spec.hidden_size, first, tile.nr)
        for row in code.loop(self.rows):
            for (lanes,) in vector_block_loop(code, columns, first, width=tile.lanes):
                yield _StateLanes(row, lanes, self.products + (row * tile.nr - first))

    def _load(self, at: _StateLanes, state: Pointer) -> Expr:
        return at.lanes.load(state + (self.first + at.row) * self.spec.hidden_size)

    def _input(self, at: _StateLanes, gate: int) -> Expr:
        per_time, per_sequence = map(self.code.size, self.spec.gate_strides)
        start = self.time * per_time + (self.first + at.row) * per_sequence
        return at.lanes.load(self.inputs + (start + gate * self.spec.hidden_size))

    def _product(self, at: _StateLanes, gate: int) -> Expr:
        return at.lanes.load(at.products + gate * self.gate_size)

    def _gate(self, at: _StateLanes, gate: int) -> Expr:
        return self._input(at, gate) + self._product(at, gate)

    def _activated(self, number: int, x: Expr, is_clipped: bool = True) -> Expr:
        name, attributes = self.cell.activations[number]
        if is_clipped and (clip := self.cell.clip) is not None:
            x = ELEMENTWISE_OPS["Clip"].emit(
                x, *(self.code.constant(n, F32) for n in (-clip, clip))
            )
        return ELEMENTWISE_OPS[name].emit(x, **dict(attributes))

    def _plain(self, at: _StateLanes) -> list[Expr]:
        return [self._activated(0, self._gate(at, 0))]

    def _gru(self, at: _StateLanes) -> list[Expr]:
        update, recalled = self._activated(0, self._gate(at, 0)), self._product(at, 2)
        if self.cell.variant:
            recalled += at.lanes.load(self.extra) if self.spec.has_extra else 0
            recalled *= self._activated(0, self._gate(at, 1))
        new = self._activated(1, self._input(at, 2) + recalled)
        return [(1.0 - update) * new + update * self._load(at, self.hidden)]

    def _lstm(self, at: _StateLanes) -> list[Expr]:
        def opening(gate: int, memory: Expr) -> Expr:
            x = self._gate(at, gate)
            if self.spec.has_extra:
                x += at.lanes.load(self.extra + gate * self.spec.hidden_size) * memory
            return self._activated(0, x)

        old = self._load(at, self.memory)
        enter = opening(0, old)
        keep = 1.0 - enter if self.cell.variant else opening(2, old)
        memory = keep * old + enter * self._activated(1, self._gate(at, 3))
        return [opening(1, memory) * self._activated(2, memory, is_clipped=False), memory]
