"""Run a segment: fill its step table for the call's sizes, and pass it to the executor."""

import copy
import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import I64, U8, U64
from emery.base.errors import Error, ExecutionError, LimitError
from emery.base.guards import RequirementCheck
from emery.base.memory import check_memory_fits
from emery.base.size_evaluator import compile_sizes
from emery.codegen.jit_library import JitLibrary
from emery.plan.kernel import FAULT_BUFFER, FAULT_WORDS, Fault
from emery.plan.steps import Segment
from emery.plan.views import Buffer
from emery.runtime.call_state import CallState
from emery.runtime.executor import executor
from emery.runtime.executor_code import StepRow, TableHeader
from emery.runtime.memory import address_of, align_up, allocate_guarded
from emery.runtime.segment_table import (
    MAX_UNITS,
    SCRATCH_ALIGNMENT,
    SegmentTable,
    row_word,
)
from emery.runtime.thread_pool_code import ARENA_BUFFER


class Binding(NamedTuple):
    """The parts of a segment that depend on the symbols' values. Threads share it, read-only."""

    table: np.ndarray
    table_address: int
    arena_bytes: int
    slot_offsets: np.ndarray
    created: list[tuple[Buffer, tuple[int, ...]]]  # The buffers to allocate, with their shapes.
    violations: dict[int, Error]  # By step: the error of a body whose requirements fail.


class _Placement(NamedTuple):
    """The buffers' addresses for one binding in one arena, as the executor's `buffers`."""

    binding: Binding
    addresses: np.ndarray
    addresses_pointer: int  # The address of that array itself.


class SegmentLayout(SegmentTable):
    """Computes a segment's step table and arena offsets from the symbols' values."""

    def __init__(self, segment: Segment, created: list[Buffer], threads: int) -> None:
        super().__init__(segment)
        self._created, self._threads = created, threads
        self._sizes: dict[Size, int] = {}
        self._table_words = np.array(self._register(self.words))
        self._scratch = self._register([step.kernel.scratch_bytes for step in segment.steps])
        self._slots = [self._register([buffer.nbytes for buffer in slot]) for slot in segment.slots]
        self._shapes = [self._register(buffer.shape) for buffer in created]
        self._created_bytes = self._register([buffer.nbytes for buffer in created])
        self._units = self._register([step.kernel.units for step in segment.steps])
        requirements = {n: s.requirements for n, s in enumerate(segment.steps) if s.requirements}
        self._checks = {index: RequirementCheck(items, {}) for index, items in requirements.items()}
        checked = (item.symbols for items in requirements.values() for item in items)
        self.symbols = sorted(dim.symbols_of(self._sizes).union(*checked))
        self._evaluate = compile_sizes(self._sizes)

    def bind(self, sizes: Mapping[str, int]) -> Binding:
        """Fill the table except for the kernels' addresses, and lay out the scratch and slots."""
        values = self._evaluate(sizes)
        if max(values[index] for index in self._units) > MAX_UNITS:
            raise LimitError(f"these sizes give a step more than {MAX_UNITS:,} units of work")
        # Values wrap to 64 bits, since a stride that is never taken may be of any size.
        words = np.array([value % 2**64 for value in values], U64).view(I64)
        table, violations = words[self._table_words], {}
        for step, check in self._checks.items():
            try:
                check(sizes)
            except Error as error:
                violations[step] = error.with_traceback(None)
                # With one unit of work, the step raises its fault if control reaches it.
                table[row_word(step, StepRow.UNITS)] = 1
        if violations:
            values = [max(value, 0) for value in values]  # Such a body's sizes mean nothing.
        scratch = dim.round_up(max(values[index] for index in self._scratch), SCRATCH_ALIGNMENT)
        slot_bytes = (align_up(max(values[index] for index in slot)) for slot in self._slots)
        *offsets, total = itertools.accumulate(slot_bytes, initial=scratch * self._threads)
        check_memory_fits(total + sum(values[index] for index in self._created_bytes))
        table[TableHeader.SCRATCH_BYTES] = scratch
        shapes = [tuple(values[index] for index in shape) for shape in self._shapes]
        created = list(zip(self._created, shapes, strict=True))
        return Binding(table, table.ctypes.data, total, np.array(offsets, I64), created, violations)

    def _register(self, sizes: list[Size] | dim.Shape) -> list[int]:
        """Register sizes for evaluation, and return their indices among the evaluated values."""
        return [self._sizes.setdefault(size, len(self._sizes)) for size in sizes]


class NativeSegment:
    """Runs a segment in the executor. `created` are the external buffers that it must allocate."""

    def __init__(
        self,
        segment: Segment,
        created: list[Buffer],
        constants: Mapping[Buffer, np.ndarray],
        library: JitLibrary,
        threads: int,
    ) -> None:
        self._segment, self._library, self._threads = segment, library, threads
        self._layout = layout = SegmentLayout(segment, created, threads)
        self._executor = executor()
        # The addresses of the buffers, followed by the fault record itself.
        self._addresses = np.zeros(layout.first_constant + len(layout.constants) + FAULT_WORDS, I64)
        self._addresses[layout.first_constant : -FAULT_WORDS] = [
            constants[buffer].ctypes.data for buffer in layout.constants
        ]
        kernels = np.array([library.addresses[step.kernel.routine] for step in segment.steps])

        @functools.lru_cache(tuning.MAX_SEGMENT_BINDINGS)
        def bind(*values: int) -> Binding:
            binding = layout.bind(dict(zip(layout.symbols, values, strict=True)))
            binding.table[row_word(0, StepRow.KERNEL) :: StepRow.WORDS][: len(kernels)] = kernels
            return binding

        self._bind = bind

    def __call__(self, call: CallState) -> None:
        self._execute(self._place_buffers(call), call)

    def prebind(self, call: CallState) -> Callable[[], None]:
        """Return a function that reruns the segment on this call's arrays and arena."""
        placement = self._place_buffers(call)
        table = ctypes.c_void_p(placement.binding.table_address)
        buffers = ctypes.c_void_p(placement.addresses_pointer)
        execute, pool, threads = self._executor.execute, self._executor.pool, self._threads
        # The function keeps alive all that the addresses point to.
        keep_alive = call, placement

        def run() -> None:
            position = execute(table, buffers, pool(threads), None, 0)
            while position >= 0:
                self._raise_any_fault(position, keep_alive[1])
                position = execute(table, buffers, pool(threads), None, position)

        return run

    def _place_buffers(self, call: CallState) -> _Placement:
        """Bind the sizes, allocate the arrays that are missing, and list every buffer's address."""
        layout, arrays, arena = self._layout, call.arrays, call.arena
        binding = self._bind(*map(call.sizes.__getitem__, layout.symbols))
        for buffer, shape in binding.created:
            if buffer not in arrays:
                arrays[buffer] = np.empty(shape, buffer.dtype)
        arena_start = arena.reserve(binding.arena_bytes)
        placement = arena.placements.get(self)
        if placement is None or placement.binding is not binding:
            placement = arena.placements[self] = self._new_placement(binding)
            placement.addresses[ARENA_BUFFER] = arena_start
            slots = slice(layout.first_slot, layout.first_constant)
            placement.addresses[slots] = binding.slot_offsets + arena_start
        addresses = placement.addresses
        for index, buffer in enumerate(layout.external, ARENA_BUFFER + 1):
            addresses[index] = address_of(arrays[buffer])
        return placement

    def _new_placement(self, binding: Binding) -> _Placement:
        addresses = self._addresses.copy()
        addresses[FAULT_BUFFER] = addresses[-FAULT_WORDS:].ctypes.data
        return _Placement(binding, addresses, addresses.ctypes.data)

    def _execute(self, placement: _Placement, call: CallState) -> None:
        """Call the executor until it is done. Python handles signals between the calls."""
        step_times = (
            None if call.step_seconds is None else (ctypes.c_int64 * len(self._segment.steps))()
        )
        table, pool = placement.binding.table_address, self._executor.pool(self._threads)
        execute, buffers, position = self._executor.execute, placement.addresses_pointer, 0
        while (position := execute(table, buffers, pool, step_times, position)) >= 0:
            self._raise_any_fault(position, placement)
        if step_times and call.step_seconds is not None:
            call.step_seconds += (nanoseconds / 1e9 for nanoseconds in step_times)

    def _raise_any_fault(self, step: int, placement: _Placement) -> None:
        """Raise the recorded fault, if any. Only then is the executor's result a step's index."""
        fault, value, limit = placement.addresses[-FAULT_WORDS:].tolist()
        if fault == Fault.BROKEN_REQUIREMENT:
            raise copy.copy(placement.binding.violations[step])
        if fault:
            cause = Fault(fault).message_format.format(value=value, limit=limit)
            raise ExecutionError(f"{self._segment.steps[step].location}: {cause}")


class DebugSegment(NativeSegment):
    """The debug arena: each buffer is allocated alone, starts as NaN, and ends at a guard page."""

    def __init__(self, segment: Segment, *rest: Any) -> None:
        self._temporaries = [buffer for slot in segment.slots for buffer in slot]
        super().__init__(Segment(segment.steps, [[buffer] for buffer in self._temporaries]), *rest)

    def __call__(self, call: CallState) -> None:
        layout = self._layout
        binding = self._bind(*[call.sizes[name] for name in layout.symbols])
        memory = {}
        for buffer in (*layout.external, *self._temporaries, *layout.constants):
            memory[buffer] = allocate_guarded(max(dim.evaluate(buffer.nbytes, call.sizes), 0))
            if buffer.is_constant or buffer in call.arrays:
                memory[buffer][:] = call.read(buffer).reshape(-1).view(U8)
        scratch = allocate_guarded(int(binding.table[TableHeader.SCRATCH_BYTES]) * self._threads)
        placement, arrays = self._new_placement(binding), (scratch, *memory.values())
        placement.addresses[ARENA_BUFFER:-FAULT_WORDS] = [array.ctypes.data for array in arrays]
        self._execute(placement, call)
        for buffer, shape in binding.created:
            call.arrays[buffer] = memory[buffer].view(buffer.dtype).reshape(shape).copy()
        for buffer in (buffer for buffer in layout.external if buffer.is_updated_in_place):
            call.arrays[buffer].reshape(-1)[:] = memory[buffer].view(buffer.dtype)
