"""Fill a plan's table for the sizes at hand, and hand it to the executor."""

import string
from collections.abc import Mapping, Sequence

from emery.base.dim import Size
from emery.base.display import printable
from emery.base.dtypes import I64, U8
from emery.codegen.constants import constant_string, constant_words
from emery.codegen.expr import Expr, select
from emery.codegen.pointer import Pointer
from emery.export.library import allocation
from emery.export.library.errors import Part
from emery.export.library.layout import ContextCode, Layout, Shared, has_workers
from emery.export.library.records import Status
from emery.export.library.shapes import check_requirements
from emery.export.library.sizes import Instructions, Opcode, Symbols, Values, evaluate
from emery.plan.kernel import FAULT_BUFFER, FAULT_WORDS, Fault
from emery.plan.steps import Plan, Segment
from emery.plan.views import Buffer
from emery.runtime.executor_code import STEP_ROW, execute_routine
from emery.runtime.memory import ALIGNMENT
from emery.runtime.segment_table import (
    MAX_UNITS,
    SCRATCH_ALIGNMENT,
    SCRATCH_WORD,
    SegmentTable,
    row_word,
)
from emery.runtime.thread_pool_code import ARENA_BUFFER

_FAULTS_IN_DATA = (Fault.INDEX_OUT_OF_RANGE, Fault.DIVISION_BY_ZERO, Fault.LENGTH)


class Runner:
    """For a plan that is one segment. Its constants lie at `offsets` among the weights."""

    def __init__(self, layout: Layout, plan: Plan, offsets: Mapping[Buffer, int]) -> None:
        (segment,) = plan.stages
        assert isinstance(segment, Segment)
        self.plan, self._segment, self._table = plan, segment, SegmentTable(segment)
        self.results = {n: port for n, port in plan.outputs.items() if isinstance(port, Buffer)}
        self._symbols, self._offsets = self._table.symbols, offsets
        code = ContextCode(layout)
        given = code.pointer_parameter(I64)
        self._generate(code, {name: given[at] for at, name in enumerate(self._symbols)})
        self._routine = code.succeed("run_plan")

    def run(
        self,
        code: ContextCode,
        symbols: Symbols,
        inputs: Mapping[str, Pointer],
        outputs: Mapping[str, Pointer],
    ) -> None:
        """An output that is not among `outputs` is left in its `result_block`."""
        outputs, hidden = dict(outputs), [name for name in self.results if name not in outputs]
        sizes = evaluate(code, symbols, (self.results[name].nbytes for name in hidden))
        for name, size in zip(hidden, sizes, strict=True):
            outputs[name] = allocation.reserve(code, result_block(code, name), size)
        memory = {buffer: inputs[name] for name, buffer in self.plan.inputs.items()}
        memory |= {buffer: outputs[name] for name, buffer in self.results.items()}
        addresses, given = self._addresses(code), code.stack_array(I64, len(self._symbols))
        for number, buffer in enumerate(self._table.external, ARENA_BUFFER + 1):
            addresses[number] = memory[buffer].address
        for position, name in enumerate(self._symbols):
            given[position] = symbols[name]
        code.attempt(self._routine, code.context, given)

    def _addresses(self, code: ContextCode) -> Pointer:
        return code.words("addresses", self._table.first_constant + len(self._table.constants))

    def _generate(self, code: ContextCode, symbols: Symbols) -> None:
        steps, sizes, shared = self._segment.steps, Instructions(symbols), code.shared
        words = list(map(sizes.size, self._table.words))
        for number, step in enumerate(steps):
            if breaches := list(map(sizes.breach, step.requirements)):
                words[row_word(number, "units")] = sizes.apply(Opcode.MAX, *breaches)
        most_units = sizes.checked(_largest(sizes, [step.kernel.units for step in steps]))
        scratch = _largest(sizes, [step.kernel.scratch_bytes for step in steps])
        words[SCRATCH_WORD] = scratch = sizes.aligned(scratch, SCRATCH_ALIGNMENT)
        starts = [sizes.apply(Opcode.MULTIPLY, scratch, sizes.given(shared[Shared.THREADS]))]
        for slot in self._segment.slots:
            largest = sizes.aligned(_largest(sizes, [buffer.nbytes for buffer in slot]), ALIGNMENT)
            starts.append(sizes.apply(Opcode.ADD, starts[-1], largest))
        total = sizes.checked(starts.pop())

        values = sizes.evaluate(code)
        too_much = f"these sizes give a step more than {MAX_UNITS:,} units of work"
        code.fail_if(values[most_units] > MAX_UNITS, Status.BAD_SIZES, too_much)
        arena = allocation.reserve(code, code.block("arena"), values[total]).address
        table, addresses = code.words("table", len(words)), self._addresses(code)
        _fill(table, values, words, 0)
        kernels = code.address_of(constant_words(step.kernel.routine for step in steps))
        for at in code.loop(len(steps)):
            table[at * len(STEP_ROW) + row_word(0, "kernel address")] = kernels[at]
        addresses[ARENA_BUFFER] = arena
        _fill(addresses + self._table.first_slot, values, starts, arena)
        offsets = code.address_of(constant_words(self._offsets[b] for b in self._table.constants))
        for at in code.loop(len(self._table.constants)):
            addresses[at + self._table.first_constant] = shared[Shared.WEIGHTS] + offsets[at]
        self._execute(code, symbols, table, addresses)

    def _execute(
        self, code: ContextCode, symbols: Symbols, table: Pointer, addresses: Pointer
    ) -> None:
        fault, shared = code.stack_array(I64, FAULT_WORDS), code.shared
        addresses[FAULT_BUFFER] = fault.address
        pool = code.pointer(select(has_workers(shared), shared[Shared.POOL], 0), I64)
        execute, step = execute_routine(code.target), code.variable(0)
        with code.while_true() as turns:
            step.value = code.call(
                execute, table, addresses, pool, "ptr null", step.value, returns=I64
            )
            turns.break_if((step.value < 0) | fault[0].ne(0))
        for number, guard in enumerate(self._segment.steps):
            if guard.requirements:
                with code.if_(step.value.eq(number)):
                    check_requirements(code, guard.requirements, symbols, {})
        places = constant_words(
            constant_string(printable(step.location)) for step in self._segment.steps
        )
        with code.failing(step.value >= 0, Status.BAD_VALUES):
            code.say(code.pointer(code.address_of(places)[step.value], U8), ": ")
            for kind in _FAULTS_IN_DATA:
                with code.if_(fault[0].eq(kind)):
                    code.say(*_filled(kind.template, {"value": fault[1], "limit": fault[2]}))


def result_block(code: ContextCode, output: str) -> Pointer:
    return code.block(("result", output))


def _largest(instructions: Instructions, sizes: Sequence[Size]) -> int:
    """Never negative, though the sizes of a body that does not run may be."""
    return instructions.apply(Opcode.MAX, *dict.fromkeys(map(instructions.size, [0, *sizes])))


def _fill(words: Pointer, values: Values, numbers: Sequence[int], base: Expr | int) -> None:
    code = words.code
    stored = code.address_of(constant_words(numbers))
    for position in code.loop(len(numbers)):
        words[position] = values[stored[position]] + base


def _filled(template: str, fields: Mapping[str, Expr]) -> list[Part]:
    parts: list[Part] = []
    for text, name, _, _ in string.Formatter().parse(template):
        parts += [text, fields[name]] if name else [text]
    return parts
