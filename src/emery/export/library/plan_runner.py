"""Generate code that has a segment's size program fill its step table, and calls the executor."""

from collections.abc import Mapping, Sequence

from emery.base.display import printable
from emery.base.dtypes import I64, U8
from emery.codegen.constants import constant_string, constant_words
from emery.codegen.expr import select
from emery.codegen.pointer import Pointer
from emery.executable.abi import FAULT_WORDS, FIRST_EXTERNAL_BUFFER, Fault, FaultWord
from emery.executable.programs import (
    ARENA_ARGUMENT,
    FIRST_ADDRESS_ARGUMENT,
    ProgramData,
    SegmentData,
)
from emery.export.library import allocation
from emery.export.library.c_structs import Status
from emery.export.library.layout import ContextBuilder, ContextLayout, SharedWord, has_workers
from emery.export.library.sizes import SizeCall, Symbols, evaluate, run_sizes
from emery.native.executor import execute_routine
from emery.plan.steps import NativeStep, Plan
from emery.plan.views import Buffer
from emery.runtime.segment import step_location


class PlanRunner:
    """Generates the code that runs a one-segment program, with its constants at `offsets`."""

    def __init__(
        self, layout: ContextLayout, plan: Plan, program: ProgramData, offsets: Sequence[int]
    ) -> None:
        (segment,) = program.stages
        assert isinstance(segment, SegmentData)
        self.plan, self._program, self._segment = plan, program, segment
        self.results = {n: port for n, port in plan.outputs.items() if isinstance(port, Buffer)}
        self._symbols = sorted(segment.layout.symbols)
        code = ContextBuilder(layout)
        symbol_values, externals = code.pointer_parameter(I64), code.pointer_parameter(I64)
        symbols = {name: symbol_values[index] for index, name in enumerate(self._symbols)}
        self._generate(code, symbols, externals, offsets)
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
        memory = {number: inputs[name] for name, number in self._program.inputs.items()}
        memory |= {number: outputs[name] for name, number in self._program.outputs.items()}
        externals = code.stack_array(I64, len(self._segment.externals))
        for position, number in enumerate(self._segment.externals):
            externals[position] = memory[number].address
        symbol_values = code.stack_array(I64, len(self._symbols))
        for position, name in enumerate(self._symbols):
            symbol_values[position] = symbols[name]
        code.call_checked(self._routine, code.context, symbol_values, externals)

    def _generate(
        self, code: ContextBuilder, symbols: Symbols, externals: Pointer, offsets: Sequence[int]
    ) -> None:
        """Emit code that binds the segment, reserves the arena, and executes."""
        segment, shared = self._segment, code.shared
        call, fault = SizeCall(code, segment.layout), code.stack_array(I64, FAULT_WORDS)
        steps = (step for step in self.plan.steps if isinstance(step, NativeStep))
        routines = {step.kernel.routine.symbol: step.kernel.routine for step in steps}
        kernels = code.address_of(constant_words(map(routines.__getitem__, segment.kernels)))
        constants = code.address_of(constant_words(offsets[index] for index in segment.constants))
        addresses = call.workspace + FIRST_ADDRESS_ARGUMENT
        for index in code.loop(len(segment.kernels)):
            addresses[index] = kernels[index]
        for index in code.loop(len(segment.constants)):
            addresses[index + len(segment.kernels)] = shared[SharedWord.WEIGHTS] + constants[index]
        arena = code.allocation("arena")
        call.run(symbols, [shared[SharedWord.THREADS], arena[allocation.ADDRESS], fault.address])
        address = allocation.reserve(code, arena, call.results[0]).address
        with code.if_(address.ne(call.workspace[ARENA_ARGUMENT])):
            call.workspace[ARENA_ARGUMENT] = address
            call.run(symbols)
        buffers = call.results + segment.buffers_at
        for index in code.loop(len(segment.externals)):
            buffers[index + FIRST_EXTERNAL_BUFFER] = externals[index]
        self._execute(code, symbols, call.results + segment.table_at, buffers, fault)

    def _execute(
        self,
        code: ContextBuilder,
        symbols: Symbols,
        table: Pointer,
        buffers: Pointer,
        fault: Pointer,
    ) -> None:
        """Emit calls of the executor until it is done, and turn any fault into an error."""
        shared = code.shared
        pool = code.pointer(select(has_workers(shared), shared[SharedWord.POOL], 0), I64)
        execute, step = execute_routine(code.target), code.variable(0)
        with code.while_true() as calls:
            step.value = code.call(
                execute, table, buffers, pool, "ptr null", step.value, returns=I64
            )
            calls.break_if((step.value < 0) | fault[FaultWord.KIND].ne(0))
        for number, check in self._segment.checks.items():
            with code.if_(step.value.eq(number)):
                run_sizes(code, check, symbols)
        locations = constant_words(
            constant_string(printable(step_location(*step))) for step in self._segment.steps
        )
        with code.if_(step.value >= 0):
            code.append_message(code.pointer(code.address_of(locations)[step.value], U8), ": ")
            message = code.pointer(fault[FaultWord.MESSAGE], U8)
            code.append_formatted(message, fault[FaultWord.FIRST], fault[FaultWord.SECOND])
            is_limit = fault[FaultWord.KIND].eq(Fault.LIMIT)
            code.ret(select(is_limit, int(Status.OUT_OF_MEMORY), int(Status.BAD_VALUES)))


def result_allocation(code: ContextBuilder, output: str) -> Pointer:
    """The context's allocation for an output that the caller does not receive."""
    return code.allocation(("result", output))
