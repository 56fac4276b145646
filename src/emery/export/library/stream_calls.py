"""Generate a stream's calls: `push`, which takes a chunk, and `flush`, which ends the signal."""

from emery.base import dim
from emery.codegen.expr import Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.compiler import StreamSpecialization
from emery.export.library import allocation
from emery.export.library.c_structs import Status
from emery.export.library.layout import ContextWord
from emery.export.library.plan_runner import PlanRunner, result_allocation
from emery.export.library.shapes import bind_symbols, check_requirements
from emery.export.library.sizes import Symbols, evaluate
from emery.export.library.state_buffers import reserve_history, state_allocation
from emery.export.library.tensors import CallBuilder, byte_count
from emery.passes.streaming.frame_counter import AFTER, BEFORE, FINAL, STARTED


def push_call(code: CallBuilder, runner: PlanRunner, stream: StreamSpecialization) -> Routine:
    """Generate `push`. It saves the static inputs, which have no time axis, for the flush."""
    _check_open(code)
    chunk_symbols = bind_symbols(code, stream.binder, code.input_shapes(stream.input_types))
    for name, size in chunk_symbols.items():
        if name != stream.symbol:
            earlier = _saved_symbol(code, name)[0]
            code.fail_if(
                code.has_begun & earlier.ne(size),
                Status.BAD_SIZES,
                *(f"{name} is ", size, " in this chunk, but was ", earlier, " in earlier ones"),
            )
    arrived = _saved_symbol(code, stream.symbol)
    before = select(code.has_begun, arrived[0], 0)
    symbols = _count_frames(code, stream, chunk_symbols, before, is_final=False)
    code.report_sizes({name: runner.results[name] for name in stream.streamed_outputs}, symbols)
    inputs, outputs = code.input_memory(stream.input_types, chunk_symbols), code.output_memory()
    static_inputs = [name for name in inputs if name not in stream.streamed_inputs]
    sizes = evaluate(
        code, chunk_symbols, (byte_count(stream.input_types[name]) for name in static_inputs)
    )
    with code.if_(~code.has_begun):
        _initialize_state(code, runner, stream, symbols)
        for name, size in zip(static_inputs, sizes, strict=True):
            allocation.reserve(code, _saved_input(code, name), size)
    _run(
        code,
        runner,
        stream,
        symbols,
        inputs,
        {name: outputs[name] for name in stream.streamed_outputs},
    )
    for name, size in zip(static_inputs, sizes, strict=True):
        allocation.move(allocation.contents(_saved_input(code, name)), inputs[name], size)
    for name, size in chunk_symbols.items():
        _saved_symbol(code, name)[0] = before + size if name == stream.symbol else size
    code.context[ContextWord.HAS_BEGUN] = 1
    return code.finish_ok("push")


def flush_call(code: CallBuilder, runner: PlanRunner, stream: StreamSpecialization) -> Routine:
    """Generate `flush`, which runs the plan once more on an empty chunk to get the last frames."""
    _check_open(code)
    with code.if_(~code.has_begun):
        code.report_sizes({}, {})
    with code.if_(code.has_begun):
        signal_symbols = {name: _saved_symbol(code, name)[0] for name in stream.binder.definitions}
        check_requirements(code, stream.check_whole_signal.requirements, signal_symbols, {})
        chunk_symbols: Symbols = {**signal_symbols, stream.symbol: 0}
        symbols = _count_frames(
            code, stream, chunk_symbols, signal_symbols[stream.symbol], is_final=True
        )
        code.report_sizes({name: runner.results[name] for name in stream.output_types}, symbols)
        inputs = {
            name: allocation.contents(_saved_input(code, name)) for name in stream.input_types
        }
        _run(code, runner, stream, symbols, inputs, code.output_memory())
    code.context[ContextWord.HAS_ENDED] = 1
    return code.finish_ok("flush")


def _check_open(code: CallBuilder) -> None:
    flushed = "the stream has been flushed; reset it to begin another signal"
    code.fail_if(code.context[ContextWord.HAS_ENDED].ne(0), Status.BAD_ARGUMENT, flushed)


def _saved_symbol(code: CallBuilder, symbol: str) -> Pointer:
    """The context's word for a symbol's value in earlier chunks; for the time symbol, the sum."""
    return code.words(("symbol", symbol), 1)


def _saved_input(code: CallBuilder, name: str) -> Pointer:
    """The context's allocation for a static input's last value. It is empty for a streamed one."""
    return code.allocation(("static input", name), is_persistent=True)


def _history_allocation(code: CallBuilder, name: str) -> Pointer:
    return code.allocation(("history", name), is_persistent=True)


def _history_start(code: CallBuilder, name: str) -> Pointer:
    """The context's word for the index of a history buffer's first frame that is still needed."""
    return code.words(("start", name), 1)


def _count_frames(
    code: CallBuilder,
    stream: StreamSpecialization,
    chunk_symbols: Symbols,
    before: Index,
    is_final: bool,
) -> dict[str, Index]:
    """Emit the frame counts of this call, and return them together with the chunk's symbols."""
    after = code.index(before) + chunk_symbols[stream.symbol]
    counters = {BEFORE: before, AFTER: after, FINAL: int(is_final)}
    counters[STARTED] = code.context[ContextWord.HAS_BEGUN]
    counts = evaluate(code, {**chunk_symbols, **counters}, stream.frame_counts.values())
    sign_bits = code.index(0)  # Negative if any count is.
    for count in counts:
        sign_bits |= count
    message = f"the model cannot be streamed to {stream.symbol} = "
    code.fail_if(sign_bits < 0, Status.BAD_SIZES, message, after)
    return {**chunk_symbols, **dict(zip(stream.frame_counts, counts, strict=True))}


def _initialize_state(
    code: CallBuilder, runner: PlanRunner, stream: StreamSpecialization, symbols: Symbols
) -> None:
    """Emit code that zeroes the recurrent state, and empties the history buffers."""
    sizes = evaluate(code, symbols, (runner.plan.inputs[name].nbytes for name in stream.carried))
    for name, size in zip(stream.carried, sizes, strict=True):
        allocation.reserve_zeroed(code, state_allocation(code, name), size)
    for history in stream.histories:
        allocation.release(_history_allocation(code, history.name))
        _history_start(code, history.name)[0] = 0


def _run(
    code: CallBuilder,
    runner: PlanRunner,
    stream: StreamSpecialization,
    symbols: Symbols,
    given: dict[str, Pointer],
    outputs: dict[str, Pointer],
) -> None:
    """Emit a run of the plan on the history buffers and the state, and then advance both."""
    inputs, buffers = dict(given), runner.plan.inputs
    for name, held, needed, _ in stream.histories:
        frame = dim.product(buffers[name].shape[1:]) * buffers[name].dtype.itemsize
        # The window's size is evaluated only to check that it cannot overflow.
        frame_bytes, _ = evaluate(code, symbols, [frame, frame * dim.symbol(needed)])
        buffer, start = _history_allocation(code, name), _history_start(code, name)
        inputs[name] = reserve_history(
            code, buffer, start, frame_bytes, symbols[held], symbols[needed]
        )
    inputs |= {name: allocation.contents(state_allocation(code, name)) for name in stream.carried}
    runner.run(code, symbols, inputs, outputs)
    for history in stream.histories:
        _history_start(code, history.name)[0] += symbols[history.dropped]
    for name in stream.carried:
        allocation.swap(state_allocation(code, name), result_allocation(code, name))
