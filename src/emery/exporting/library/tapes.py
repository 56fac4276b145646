"""Make room on the tapes of caches and of streams. What they hold is only moved, never changed."""

import functools

from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import I64
from emery.exporting.library import blocks
from emery.exporting.library.failing import FailingCode
from emery.exporting.library.layout import ContextCode
from emery.exporting.library.records import Status
from emery.exporting.library.sizes import Symbols, evaluate
from emery.jit.code import Routine
from emery.jit.expr import Expr, Index, at_least, at_most
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.passes.caches import Cache
from emery.runtime.caches import LEAST_CAPACITY
from emery.runtime.history import ALWAYS_KEPT_FRAMES, MOST_ROOM, ROOM


def with_room(
    code: ContextCode,
    block: Pointer,
    room: Pointer,
    cache: Cache,
    past: Shape,
    itemsize: int,
    symbols: Symbols,
) -> Expr:
    """Let a cache take this call's positions, and return its capacity, which `room` keeps."""
    axis, frame = cache.axis, dim.product(past[cache.axis + 1 :]) * itemsize
    rows = dim.product(past[:axis])
    most = rows * frame * (2 * cache.length + LEAST_CAPACITY)  # Only so that it is checked.
    *sizes, _ = evaluate(code, symbols, [rows, frame, past[axis], cache.length, most])
    code.attempt(_grow(code.target), block, room, *sizes)
    return room[0]


def frames_from(
    code: FailingCode, block: Pointer, start: Pointer, frame: Index, held: Index, needed: Index
) -> Pointer:
    """A stream's `needed` frames, the first of which are `held`. `start` keeps where they are."""
    code.attempt(_slide(code.target), block, start, frame, held, needed)
    return blocks.contents(block) + start[0] * frame


@functools.cache
def _grow(target: Target) -> Routine:
    code = FailingCode(target)
    block, room = code.pointer_parameter(I64), code.pointer_parameter(I64)
    rows, frame, filled, needed = (code.integer_parameter() for _ in range(4))
    capacity = code.variable(LEAST_CAPACITY)
    with code.repeat() as doubling:
        doubling.leave_if(capacity.value > needed)
        capacity.value *= 2
    with code.when(capacity.value.ne(room[0])):
        larger, old = blocks.new_block(code), blocks.contents(block)
        new = blocks.zeroed(code, larger, rows * capacity.value * frame)
        with code.when(filled * frame > 0):
            for row in code.loop(rows):
                place, source = new + row * capacity.value * frame, old + row * room[0] * frame
                blocks.move(place, source, filled * frame)
        blocks.swap(block, larger)
        blocks.release(larger)
        room[0] = capacity.value
    return code.succeed("grow")


@functools.cache
def _slide(target: Target) -> Routine:
    code = FailingCode(target)
    block, start = code.pointer_parameter(I64), code.pointer_parameter(I64)
    frame, held, needed = (code.integer_parameter() for _ in range(3))
    length = block[blocks.BYTES] // at_least(frame, 1)
    is_modest = length <= needed * MOST_ROOM + ALWAYS_KEPT_FRAMES
    with code.when(frame.eq(0) | (is_modest & (start[0] + needed <= length))):
        code.leave(int(Status.OK))
    history = blocks.contents(block) + start[0] * frame
    kept = at_most(held, at_least(length - start[0], 0)) * frame
    is_reused = is_modest & (needed <= start[0]) & (start[0] <= length)
    with code.when(is_reused):
        blocks.move(blocks.contents(block), history, kept)
    with code.when(~is_reused):
        other = blocks.new_block(code)
        blocks.move(blocks.zeroed(code, other, needed * frame * ROOM), history, kept)
        blocks.swap(block, other)
        blocks.release(other)
    start[0] = 0
    return code.succeed("slide")
