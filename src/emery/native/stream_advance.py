"""The size program that advances a stream: it counts a call's frames, and slides its histories."""

from collections.abc import Iterable, Mapping, Sequence

from emery.base import tuning
from emery.base.dim import Size
from emery.base.guards import Requirement
from emery.executable.model import HistoryBuffer
from emery.executable.programs import MISMATCH, SizeProgram
from emery.native.size_programs import SizeProgramBuilder, Value
from emery.passes.streaming.frame_counter import AFTER, BEFORE, FINAL, STARTED


def advance_program(
    symbol: str,
    sources: Mapping[str, str],
    whole_signal: Iterable[Requirement],
    frame_counts: Mapping[str, Size],
    histories: Sequence[HistoryBuffer],
) -> SizeProgram:
    """Build the program of a stream's call, which `StreamData` describes.

    `symbol` is that of the time axis, and `sources` lists all the inputs' symbols. The requirements
    in `whole_signal` are checked in the flush.
    """
    builder = SizeProgramBuilder(3 + len(sources) + 2 * len(histories))
    chunk, (started, final, before, *rest) = builder.sizes, builder.arguments
    for name, earlier in zip(sources, rest, strict=False):
        if name != symbol:
            size = chunk.symbol(name)
            changed = f"{name} is ", size, " in this chunk, but was ", earlier, " in earlier ones"
            chunk.fail_if(started * size.differs_from(earlier), MISMATCH, changed)
    after = before + chunk.symbol(symbol)
    signal = chunk.with_symbols({symbol: after})
    for item in whole_signal:
        signal.fail_if(final * signal.violation(item), MISMATCH, item.message(sources))
    progress = chunk.with_symbols({BEFORE: before, AFTER: after, STARTED: started, FINAL: final})
    counts = {name: progress(size).checked() for name, size in frame_counts.items()}
    impossible = f"the model cannot be streamed to {symbol} = ", after
    chunk.fail_if(chunk(0).min(*counts.values()) < 0, MISMATCH, impossible)
    results, positions = list(counts.values()), rest[len(sources) :]
    for history, capacity, start in zip(histories, positions[::2], positions[1::2], strict=True):
        results += _slide(capacity, start, counts[history.held], counts[history.needed])
    return builder.finish(results)


def _slide(capacity: Value, start: Value, held: Value, needed: Value) -> list[Value]:
    """Decide what to do with a history buffer, its new capacity, and how many frames to move.

    Each call sees a window that slides along the buffer. When the window would pass the end, the
    frames that are still needed move to the start. They stay intact, in case the call fails.
    """
    is_too_large = (
        capacity > needed * tuning.MAX_HISTORY_CAPACITY_FACTOR + tuning.ALWAYS_KEPT_FRAMES
    )
    moves = is_too_large.max(start + needed > capacity)
    # The memory is reused only if the new window does not overlap the old frames.
    reallocates = moves * is_too_large.max(start < needed, start > capacity)
    new_capacity = capacity + reallocates * (needed * tuning.HISTORY_CAPACITY_FACTOR - capacity)
    return [moves + reallocates, new_capacity, held.min((capacity - start).max(0))]
