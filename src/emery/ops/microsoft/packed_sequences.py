"""Sequences of different lengths that lie one after another along a single axis of tokens."""

from typing import NamedTuple

from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.errors import ModelError
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.checks import INDEX_DTYPES, check_rank, common_dtype
from emery.ops.terms import Term, arange

_MAX_CAPTURED_STEPS = 8


class PackedSequences(NamedTuple):
    starts: Term  # [sequence]
    lengths: Term  # [sequence]
    owners: Term  # [token]: its sequence
    steps: Term  # [token]: its position in its sequence

    @classmethod
    def of(cls, offsets: Term, tokens: Size) -> "PackedSequences":
        """Check and decode the offsets at which each sequence starts and the last one ends."""
        build = offsets.build
        check_rank(offsets.value, 1, 1)
        common_dtype([offsets.value], INDEX_DTYPES)
        offsets, count = offsets.cast(I64), offsets.shape[0] - 1
        starts, ends = offsets.slice(0, 0, count), offsets.slice(0, 1, count + 1)
        message = "the cumulative lengths start at {}, but must start at 0"
        check_range(build, offsets.slice(0, 0, 1).value, 0, 0, message)
        message = "the cumulative lengths end at {}, but there are {} tokens"
        check_range(
            build, offsets.slice(0, count, count + 1).value, tokens, tokens, message, tokens
        )
        message = "the cumulative lengths give a sequence {} of the {} tokens"
        lengths = Term(build, check_range(build, (ends - starts).value, 0, tokens, message, tokens))
        # Made from the checked lengths, so that nothing is indexed before the check.
        ends = lengths.op("CumSum", build.size(0))
        starts, indices = ends - lengths, arange(build, tokens)
        owners = (indices.op("Unsqueeze", [1]) >= ends).cast(I64).op("ReduceSum", [1], keepdims=0)
        return cls(starts, lengths, owners, indices - starts.op("Gather", owners))

    def first_steps(self, x: Term, count: Size) -> Term:
        """Return [sequence][step][...] for `count` steps, with zeros after a sequence's end."""
        steps = arange(x.build, count)
        exists = steps < self.lengths.op("Unsqueeze", [1])
        rows = x.op("Gather", exists.where(self.starts.op("Unsqueeze", [1]) + steps, 0))
        return exists.reshape(*exists.shape, *[1] * (x.value.rank - 1)).where(rows, 0)


def check_capture(capture_count: Value | None, capacity: int) -> None:
    """Check the request for each sequence's first steps, which speculative decoding replays."""
    if not 0 <= capacity <= _MAX_CAPTURED_STEPS:
        raise ModelError(f"state_update_capacity must be from 0 to {_MAX_CAPTURED_STEPS}")
    if (capture_count is None) != (capacity == 0):
        raise ModelError("capture_count must be given exactly when state_update_capacity is not 0")


def keep_steps(x: Term, counts: Term) -> Term:
    """Zero all but the first `counts` steps of each sequence in [sequence][step][...]."""
    batch, steps = x.shape[:2]
    is_kept = arange(x.build, steps) < counts.cast(I64).reshape(batch, 1)
    return is_kept.reshape(batch, steps, *[1] * (x.value.rank - 2)).where(x, 0)
