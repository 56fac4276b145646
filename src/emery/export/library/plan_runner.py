"""Generate code that fills a plan's step table for the call's sizes, and calls the executor."""

import string
from collections.abc import Mapping, Sequence

from emery.base.dim import Size
from emery.base.display import printable
from emery.base.dtypes import I64, U8
from emery.codegen.constants import constant_string, constant_words
from emery.codegen.expr import Expr, select
from emery.codegen.pointer import Pointer
from emery.export.library import allocation
from emery.export.library.c_structs import Status
from emery.export.library.errors import MessagePart
from emery.export.library.layout import ContextBuilder, ContextLayout, SharedWord, has_workers
from emery.export.library.shapes import check_requirements
from emery.export.library.sizes import Opcode, SizeProgramBuilder, SizeValues, Symbols, evaluate
from emery.plan.kernel import FAULT_BUFFER, FAULT_WORDS, Fault, FaultWord
from emery.plan.steps import Plan, Segment
from emery.plan.views import Buffer
from emery.runtime.executor_code import StepRow, TableHeader, execute_routine
from emery.runtime.memory import ALIGNMENT
from emery.runtime.segment_table import (
    MAX_UNITS,
    SCRATCH_ALIGNMENT,
    SegmentTable,
    row_word,
)
from emery.runtime.thread_pool_code import ARENA_BUFFER

_FAULTS_IN_DATA = (Fault.INDEX_OUT_OF_RANGE, Fault.DIVISION_BY_ZERO, Fault.SEQUENCE_LENGTH)


class PlanRunner:
    """Generates the code that runs a one-segment plan, with its constants at `offsets`.

    It is the exported counterpart of `SegmentLayout` and `NativeSegment`.
    """

    def __init__(self, layout: ContextLayout, plan: Plan, offsets: Mapping[Buffer, int]) -> None:
        (segment,) = plan.stages
        assert isinstance(segment, Segment)
        self.plan, self._segment, self._table = plan, segment, SegmentTable(segment)
        self.results = {n: port for n, port in plan.outputs.items() if isinstance(port, Buffer)}
        self._symbols, self._offsets = self._table.symbols, offsets
        code = ContextBuilder(layout)
        symbol_values = code.pointer_parameter(I64)
        self._generate(
            code, {name: symbol_values[index] for index, name in enumerate(self._symbols)}
        )
        self._routine = code.finish_ok("run_plan")

    def run(
        self,
        code: ContextBuilder,
        symbols: Symbols,
        inputs: Mapping[str, Pointer],
        outputs: Mapping[str, Pointer],
    ) -> None:
        """Emit a run of the plan. An output not in `outputs` goes to its `result_allocation`."""
        outputs, internal = dict(outputs), [name for name in self.results if name not in outputs]
        sizes = evaluate(code, symbols, (self.results[name].nbytes for name in internal))
        for name, size in zip(internal, sizes, strict=True):
            outputs[name] = allocation.reserve(code, result_allocation(code, name), size)
        memory = {buffer: inputs[name] for name, buffer in self.plan.inputs.items()}
        memory |= {buffer: outputs[name] for name, buffer in self.results.items()}
        addresses, symbol_values = self._addresses(code), code.stack_array(I64, len(self._symbols))
        for number, buffer in enumerate(self._table.external, ARENA_BUFFER + 1):
            addresses[number] = memory[buffer].address
        for position, name in enumerate(self._symbols):
            symbol_values[position] = symbols[name]
        code.call_checked(self._routine, code.context, symbol_values)

    def _addresses(self, code: ContextBuilder) -> Pointer:
        return code.words("addresses", self._table.first_constant + len(self._table.constants))

    def _generate(self, code: ContextBuilder, symbols: Symbols) -> None:
        """Emit code that lays out the arena, fills the table and the addresses, and executes."""
        steps, shared = self._segment.steps, code.shared
        instructions = SizeProgramBuilder(symbols)
        # Until the program is evaluated, each size below is the number of its instruction.
        words = list(map(instructions.size, self._table.words))
        for number, step in enumerate(steps):
            if violations := list(map(instructions.violation, step.requirements)):
                # This step only raises a fault, so it has a unit only if a requirement is broken.
                words[row_word(number, StepRow.UNITS)] = instructions.apply(Opcode.MAX, *violations)
        max_units = instructions.checked(
            _max_size(instructions, [step.kernel.units for step in steps])
        )
        scratch = _max_size(instructions, [step.kernel.scratch_bytes for step in steps])
        scratch = instructions.align_up(scratch, SCRATCH_ALIGNMENT)
        words[TableHeader.SCRATCH_BYTES] = scratch
        threads = instructions.given(shared[SharedWord.THREADS])
        starts = [instructions.apply(Opcode.MULTIPLY, scratch, threads)]
        for slot in self._segment.slots:
            largest = instructions.align_up(
                _max_size(instructions, [buffer.nbytes for buffer in slot]), ALIGNMENT
            )
            starts.append(instructions.apply(Opcode.ADD, starts[-1], largest))
        total = instructions.checked(starts.pop())

        values = instructions.evaluate(code)
        message = f"these sizes give a step more than {MAX_UNITS:,} units of work"
        code.fail_if(values[max_units] > MAX_UNITS, Status.BAD_SIZES, message)
        arena = allocation.reserve(code, code.allocation("arena"), values[total]).address
        table, addresses = code.words("table", len(words)), self._addresses(code)
        _fill(table, values, words, 0)
        kernels = code.address_of(constant_words(step.kernel.routine for step in steps))
        for index in code.loop(len(steps)):
            table[index * StepRow.WORDS + row_word(0, StepRow.KERNEL)] = kernels[index]
        addresses[ARENA_BUFFER] = arena
        _fill(addresses + self._table.first_slot, values, starts, arena)
        offsets = code.address_of(constant_words(self._offsets[b] for b in self._table.constants))
        for index in code.loop(len(self._table.constants)):
            addresses[index + self._table.first_constant] = (
                shared[SharedWord.WEIGHTS] + offsets[index]
            )
        self._execute(code, symbols, table, addresses)

    def _execute(
        self, code: ContextBuilder, symbols: Symbols, table: Pointer, addresses: Pointer
    ) -> None:
        """Emit calls of the executor until it is done, and turn any fault into an error."""
        fault, shared = code.stack_array(I64, FAULT_WORDS), code.shared
        addresses[FAULT_BUFFER] = fault.address
        pool = code.pointer(select(has_workers(shared), shared[SharedWord.POOL], 0), I64)
        execute, step = execute_routine(code.target), code.variable(0)
        with code.while_true() as calls:
            step.value = code.call(
                execute, table, addresses, pool, "ptr null", step.value, returns=I64
            )
            calls.break_if((step.value < 0) | fault[FaultWord.KIND].ne(0))
        for number, planned in enumerate(self._segment.steps):
            if planned.requirements:
                with code.if_(step.value.eq(number)):
                    check_requirements(code, planned.requirements, symbols, {})
        locations = constant_words(
            constant_string(printable(step.location)) for step in self._segment.steps
        )
        with code.failing(step.value >= 0, Status.BAD_VALUES):
            code.append_message(code.pointer(code.address_of(locations)[step.value], U8), ": ")
            for kind in _FAULTS_IN_DATA:
                with code.if_(fault[FaultWord.KIND].eq(kind)):
                    fields = {"value": fault[FaultWord.VALUE], "limit": fault[FaultWord.LIMIT]}
                    code.append_message(*_format_parts(kind.message_format, fields))


def result_allocation(code: ContextBuilder, output: str) -> Pointer:
    """The context's allocation for an output that the caller does not receive."""
    return code.allocation(("result", output))


def _max_size(instructions: SizeProgramBuilder, sizes: Sequence[Size]) -> int:
    """The maximum of `sizes` and zero. The sizes of a body that does not run may be negative."""
    return instructions.apply(Opcode.MAX, *dict.fromkeys(map(instructions.size, [0, *sizes])))


def _fill(words: Pointer, values: SizeValues, numbers: Sequence[int], base: Expr | int) -> None:
    """Emit code that sets each word to `base` plus the result of one numbered instruction."""
    code = words.code
    stored = code.address_of(constant_words(numbers))
    for position in code.loop(len(numbers)):
        words[position] = values[stored[position]] + base


def _format_parts(template: str, fields: Mapping[str, Expr]) -> list[MessagePart]:
    """Split a format string into message parts, with its fields replaced by run-time values."""
    parts: list[MessagePart] = []
    for text, name, _, _ in string.Formatter().parse(template):
        parts += [text, fields[name]] if name else [text]
    return parts
