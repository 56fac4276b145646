"""The calls of a stream: one that takes a chunk, and one that ends the signal."""

from emery.base import dim
from emery.codegen.expr import Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.compiler import StreamSpecialization
from emery.export.library import allocation
from emery.export.library.layout import Context
from emery.export.library.records import Status
from emery.export.library.running import Runner, result_block
from emery.export.library.shapes import bind_symbols, check_requirements
from emery.export.library.sizes import Symbols, evaluate
from emery.export.library.state_buffers import frames_from
from emery.export.library.tensors import CallCode, byte_count
from emery.passes.streaming.clock import AFTER, BEFORE, FINAL, STARTED


def push_call(code: CallCode, runner: Runner, stream: StreamSpecialization) -> Routine:
    _check_open(code)
    own = bind_symbols(code, stream.binder, code.input_shapes(stream.input_types))
    for name, size in own.items():
        if name != stream.symbol:
            earlier = _remembered(code, name)[0]
            code.fail_if(
                code.has_begun & earlier.ne(size),
                Status.BAD_SIZES,
                *(f"{name} is ", size, " in this chunk, but was ", earlier, " in earlier ones"),
            )
    arrived = _remembered(code, stream.symbol)
    before = select(code.has_begun, arrived[0], 0)
    symbols = _counted(code, stream, own, before, is_final=False)
    code.tell_sizes({name: runner.results[name] for name in stream.streamed_outputs}, symbols)
    inputs, outputs = code.input_memory(stream.input_types, own), code.output_memory()
    timeless = [name for name in inputs if name not in stream.streamed_inputs]
    sizes = evaluate(code, own, (byte_count(stream.input_types[name]) for name in timeless))
    with code.if_(~code.has_begun):
        _start(code, runner, stream, symbols)
        for name, size in zip(timeless, sizes, strict=True):
            allocation.reserve(code, code.block(("kept", name), is_kept=True), size)
    _run(
        code,
        runner,
        stream,
        symbols,
        inputs,
        {name: outputs[name] for name in stream.streamed_outputs},
    )
    for name, size in zip(timeless, sizes, strict=True):
        allocation.move(allocation.contents(code.block(("kept", name))), inputs[name], size)
    for name, size in own.items():
        _remembered(code, name)[0] = before + size if name == stream.symbol else size
    code.context[Context.HAS_BEGUN] = 1
    return code.succeed("push")


def flush_call(code: CallCode, runner: Runner, stream: StreamSpecialization) -> Routine:
    _check_open(code)
    with code.if_(~code.has_begun):
        code.tell_sizes({}, {})
    with code.if_(code.has_begun):
        whole = {name: _remembered(code, name)[0] for name in stream.binder.definitions}
        check_requirements(code, stream.check_whole.requirements, whole, {})
        own: Symbols = {**whole, stream.symbol: 0}
        symbols = _counted(code, stream, own, whole[stream.symbol], is_final=True)
        code.tell_sizes({name: runner.results[name] for name in stream.output_types}, symbols)
        inputs = {
            name: allocation.contents(code.block(("kept", name), is_kept=True))
            for name in stream.input_types
        }
        _run(code, runner, stream, symbols, inputs, code.output_memory())
    code.context[Context.HAS_ENDED] = 1
    return code.succeed("flush")


def _check_open(code: CallCode) -> None:
    flushed = "the stream has been flushed; reset it to begin another signal"
    code.fail_if(code.context[Context.HAS_ENDED].ne(0), Status.BAD_ARGUMENT, flushed)


def _remembered(code: CallCode, symbol: str) -> Pointer:
    """Its value in the chunks so far; for the stream's own symbol, their sum."""
    return code.words(("symbol", symbol), 1)


def _counted(
    code: CallCode, stream: StreamSpecialization, own: Symbols, before: Index, is_final: bool
) -> dict[str, Index]:
    """With the counts of frames in this call."""
    after = code.index(before) + own[stream.symbol]
    counters = {BEFORE: before, AFTER: after, FINAL: int(is_final)}
    counters[STARTED] = code.context[Context.HAS_BEGUN]
    counts = evaluate(code, {**own, **counters}, stream.counts.values())
    lowest = code.index(0)
    for count in counts:
        lowest |= count
    refusal = f"the model cannot be streamed to {stream.symbol} = "
    code.fail_if(lowest < 0, Status.BAD_SIZES, refusal, after)
    return {**own, **dict(zip(stream.counts, counts, strict=True))}


def _start(code: CallCode, runner: Runner, stream: StreamSpecialization, symbols: Symbols) -> None:
    sizes = evaluate(code, symbols, (runner.plan.inputs[name].nbytes for name in stream.carried))
    for name, size in zip(stream.carried, sizes, strict=True):
        allocation.zeroed(code, code.block(("held", name), is_kept=True), size)
    for tape in stream.histories:
        allocation.release(code.block(("tape", tape.name), is_kept=True))
        code.words(("start", tape.name), 1)[0] = 0


def _run(
    code: CallCode,
    runner: Runner,
    stream: StreamSpecialization,
    symbols: Symbols,
    given: dict[str, Pointer],
    outputs: dict[str, Pointer],
) -> None:
    inputs, buffers = dict(given), runner.plan.inputs
    for name, held, needed, _ in stream.histories:
        frame = dim.product(buffers[name].shape[1:]) * buffers[name].dtype.itemsize
        frame_bytes, _ = evaluate(code, symbols, [frame, frame * dim.symbol(needed)])
        block, start = code.block(("tape", name)), code.words(("start", name), 1)
        inputs[name] = frames_from(code, block, start, frame_bytes, symbols[held], symbols[needed])
    inputs |= {name: allocation.contents(code.block(("held", name))) for name in stream.carried}
    runner.run(code, symbols, inputs, outputs)
    for tape in stream.histories:
        code.words(("start", tape.name), 1)[0] += symbols[tape.dropped]
    for name in stream.carried:
        allocation.swap(code.block(("held", name)), result_block(code, name))
