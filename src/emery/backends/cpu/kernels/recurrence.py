"""The recurrence kernel: the time steps of an RNN, GRU or LSTM.

    for register tile of sequences:             # one unit
        for time step:
            for panel of the hidden state:      # in reverse on odd time steps
                for gate:
                    products[gate] = microkernel(hidden, weights[panel, gate])
                next hidden[panel] = cell(inputs[time] + products)

With `is_stepwise`, the time loop is in the plan instead, and a unit is one panel for one tile in
one time step, so that each thread keeps its own part of the weights in cache. A GRU that resets
before multiplying first makes a pass over all panels for its reset gate, so it is never stepwise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, vector_block_loop
from emery.backends.cpu.kernels.packing import panel_columns
from emery.backends.cpu.microkernels.gemm import gemm_microkernel
from emery.backends.cpu.microkernels.protocols import RegisterTile
from emery.backends.cpu.microkernels.weight_formats.dense import K_CHUNK
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.base.rnn_cell import RnnCell
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

# The gates, in ONNX's order. The candidate is the new value that the other gates let through.
_GRU_UPDATE, _GRU_RESET, _GRU_CANDIDATE = range(3)
_LSTM_INPUT, _LSTM_OUTPUT, _LSTM_FORGET, _LSTM_CANDIDATE = range(4)
# The cell's activations, as ONNX names them: f for gates, g for the candidate, h for the output.
_F, _G, _H = range(3)


@dataclass(frozen=True)
class Recurrence:
    """One direction of a recurrent layer. Its operands are:

    inputs          the input's part of each gate, with `gate_strides` along time and batch
    weights         [panel][gate][hidden size][NR]
    extra           an LSTM's peepholes or a GRU's recurrent bias, read only with `has_extra`
    lengths         the length of each sequence
    history         the output: the hidden state at every time step
    hidden pair     two hidden states that alternate, the first with the initial value
    cell state      an LSTM's, with the initial value, updated in place
    iteration       the counter of the plan's loop, only with `is_stepwise`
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
    """One vector of one sequence's state, and the location of its first gate's products."""

    row: Index
    lanes: Lanes
    products: Pointer


def _zigzag(iteration: Expr, index: Index, begin: Index, end: Index) -> Expr:
    """Reverse a range on odd iterations, which then start with weights that are still cached."""
    return select((iteration & 1).eq(0), index, begin + end - 1 - index)


class _RecurrenceGenerator:
    """Emits the code of a `Recurrence`."""

    def __init__(self, spec: Recurrence, target: Target) -> None:
        self.spec, self.cell, self.tile = spec, spec.cell, spec.tile
        dtypes = [F32, F32, F32, I64, F32, F32, F32, *[I64] * spec.is_stepwise]
        self.code = code = KernelBuilder(target, dtypes)
        self.inputs, self.weights, self.extra, self.lengths, *states = code.operands
        self.counter = states.pop() if spec.is_stepwise else None
        self.history, self.hidden_pair, self.cell_state = states
        self.panels = dim.ceil_divide(spec.hidden_size, self.tile.nr)
        self.gate_size = self.tile.mr * self.tile.nr
        self.products = code.stack_array(F32, self.cell.gate_count * self.gate_size)
        self.indirection = code.stack_array(I64, self.tile.mr)

    def generate(self) -> Kernel:
        spec, code, tile = self.spec, self.code, self.tile
        tiles = dim.ceil_divide(spec.batch, tile.mr)
        vectors = self.cell.gate_count * tile.vectors * (dim.minimum(spec.batch, tile.mr) + 1)
        panel_cycles = vectors * (spec.hidden_size + 40)
        if self.counter is not None:
            iteration = self.counter[0]
            units = StridedLoop(code, (self.panels, tiles), [(1, 0), (0, 1)])
            for index in code.loop(code.end, code.begin):
                panel, sequences = units.offsets(_zigzag(iteration, index, code.begin, code.end))
                self._select_sequences(sequences)
                self._select_time_step(iteration)
                self._update(panel)
            return code.kernel("recurrence", units.count, panel_cycles)
        for sequences in code.loop(code.end, code.begin):
            self._select_sequences(sequences)
            for step in code.loop(code.size(spec.time_steps)):
                self._select_time_step(step)
                for panel in code.loop(self.panels if self.cell.resets_first else 0):
                    self._reset(panel)
                for panel in code.loop(self.panels):
                    self._update(_zigzag(code.index(step), panel, 0, self.panels))
        reset_bytes = tile.mr * spec.hidden_size * F32.itemsize
        return code.kernel(
            "recurrence", tiles, spec.time_steps * self.panels * panel_cycles, reset_bytes
        )

    def _select_sequences(self, index: Index) -> None:
        """Make one register tile of sequences current, and check their lengths."""
        code, time_steps = self.code, self.code.size(self.spec.time_steps)
        self.first = index * self.tile.mr
        self.rows = minimum(code.size(self.spec.batch) - self.first, self.tile.mr)
        for row in code.loop(self.rows):
            length = self.lengths[self.first + row]
            message = "a sequence's length is outside 0 to {}: it is {}"
            code.fail_if(~length.in_range(time_steps + 1), message, time_steps, length)

    def _select_time_step(self, iteration: Index) -> None:
        """Set the current time, and which of the two hidden states is read and written."""
        size = self.code.size(self.spec.batch * self.spec.hidden_size)
        self.time = (
            self.code.size(self.spec.time_steps) - 1 - iteration
            if self.cell.is_reverse
            else iteration
        )
        self.hidden, self.next_hidden = (
            self.hidden_pair + ((iteration + n) & 1) * size for n in (0, 1)
        )

    def _reset(self, panel: Index) -> None:
        """Write one panel of the hidden state, times a GRU's reset gate, to scratch memory."""
        self._multiply(self.hidden + self.first * self.spec.hidden_size, panel, _GRU_RESET, 1)
        for at in self._state_loop(panel):
            reset = self._activate(_F, self._gate(at, _GRU_RESET)) * self._load(at, self.hidden)
            at.lanes.store(self.code.scratch + at.row * self.spec.hidden_size, reset)

    def _update(self, panel: Index) -> None:
        """Compute one panel of the next state. A sequence that has ended keeps its state."""
        code, cell, hidden_size = self.code, self.cell, self.spec.hidden_size
        # A GRU that resets first multiplies the hidden state here only for its update gate.
        hidden_gates = 1 if cell.resets_first else cell.gate_count
        self._multiply(self.hidden + self.first * hidden_size, panel, 0, hidden_gates)
        if cell.resets_first:
            self._multiply(code.scratch, panel, _GRU_CANDIDATE, 1)
        new_state = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[cell.kind]
        states = (self.hidden, self.next_hidden), (self.cell_state, self.cell_state)
        for at in self._state_loop(panel):
            sequence = self.first + at.row
            is_active = code.index(self.time) < self.lengths[sequence]
            new = new_state(at)
            for (old, destination), value in zip(states, new, strict=False):
                at.lanes.store(
                    destination + sequence * hidden_size,
                    select(is_active, value, self._load(at, old)),
                )
            row = self.time * code.size(self.spec.batch) + sequence
            at.lanes.store(self.history + row * hidden_size, select(is_active, new[0], 0))

    def _multiply(self, a: Pointer, panel: Index, first_gate: int, gates: int) -> None:
        """Multiply the current rows of `a` by one panel of weights, for a range of gates."""
        code, tile, hidden_size = self.code, self.tile, self.spec.hidden_size
        for row in code.loop(self.rows):
            self.indirection[row] = (a + row * hidden_size).address
        routine = gemm_microkernel(code.target, tile, True, hidden_size > K_CHUNK)
        for gate in code.loop(first_gate + gates, first_gate):
            weights = self.weights + (panel * self.cell.gate_count + gate) * hidden_size * tile.nr
            products = self.products + gate * self.gate_size
            arguments = (self.rows, self.indirection, 0, 1, hidden_size, weights, tile.nr, products)
            code.call_void(routine, *arguments, weights.address, 0, 0, 0, 0)  # No prefetch strides.

    def _state_loop(self, panel: Index) -> Iterator[_StateLanes]:
        code, tile, first = self.code, self.tile, panel * self.tile.nr
        columns = panel_columns(code, self.spec.hidden_size, first, tile.nr)
        for row in code.loop(self.rows):
            for (lanes,) in vector_block_loop(code, columns, first, width=tile.lanes):
                yield _StateLanes(row, lanes, self.products + (row * tile.nr - first))

    def _load(self, at: _StateLanes, state: Pointer) -> Expr:
        return at.lanes.load(state + (self.first + at.row) * self.spec.hidden_size)

    def _input(self, at: _StateLanes, gate: int) -> Expr:
        time_stride, sequence_stride = map(self.code.size, self.spec.gate_strides)
        start = self.time * time_stride + (self.first + at.row) * sequence_stride
        return at.lanes.load(self.inputs + (start + gate * self.spec.hidden_size))

    def _product(self, at: _StateLanes, gate: int) -> Expr:
        return at.lanes.load(at.products + gate * self.gate_size)

    def _gate(self, at: _StateLanes, gate: int) -> Expr:
        """A gate's value before its activation."""
        return self._input(at, gate) + self._product(at, gate)

    def _activate(self, index: int, x: Expr, is_clipped: bool = True) -> Expr:
        """Clip a value if the cell asks for that, and apply one of its activations."""
        name, attributes = self.cell.activations[index]
        if is_clipped and (clip := self.cell.clip) is not None:
            x = ELEMENTWISE_OPS["Clip"].emit(
                x, *(self.code.constant(n, F32) for n in (-clip, clip))
            )
        return ELEMENTWISE_OPS[name].emit(x, **dict(attributes))

    def _rnn(self, at: _StateLanes) -> list[Expr]:
        return [self._activate(_F, self._gate(at, 0))]

    def _gru(self, at: _StateLanes) -> list[Expr]:
        update = self._activate(_F, self._gate(at, _GRU_UPDATE))
        recurrent = self._product(at, _GRU_CANDIDATE)
        if self.cell.is_alternate_form:
            recurrent += at.lanes.load(self.extra) if self.spec.has_extra else 0
            recurrent *= self._activate(_F, self._gate(at, _GRU_RESET))
        candidate = self._activate(_G, self._input(at, _GRU_CANDIDATE) + recurrent)
        return [(1.0 - update) * candidate + update * self._load(at, self.hidden)]

    def _lstm(self, at: _StateLanes) -> list[Expr]:
        def gate_value(gate: int, cell_state: Expr) -> Expr:
            x = self._gate(at, gate)
            if self.spec.has_extra:
                x += at.lanes.load(self.extra + gate * self.spec.hidden_size) * cell_state
            return self._activate(_F, x)

        old = self._load(at, self.cell_state)
        input_gate = gate_value(_LSTM_INPUT, old)
        forget_gate = (
            1.0 - input_gate if self.cell.is_alternate_form else gate_value(_LSTM_FORGET, old)
        )
        cell_state = forget_gate * old
        cell_state += input_gate * self._activate(_G, self._gate(at, _LSTM_CANDIDATE))
        output_gate = gate_value(_LSTM_OUTPUT, cell_state)
        return [output_gate * self._activate(_H, cell_state, is_clipped=False), cell_state]
