"""The operators of graphs that keep frames from call to call, on tapes that the engine owns."""

import numpy as np
from numpy import ndarray

from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops.checks import with_size
from emery.ops.registry import operator


def _appended_type(
    context: InferenceContext,
    tape: Value,
    span: Value,
    *parts: Value,
    axis: int,
    tape_axis: int,
) -> TensorType:
    assert span.sizes
    frame = [*tape.shape[:tape_axis], *tape.shape[tape_axis + 1 :]]
    for part in parts:
        for size, other in zip(frame, part.shape[:axis] + part.shape[axis + 1 :], strict=True):
            context.require_equal(size, other, "the sizes of the old frames and of the new")
    return TensorType(tape.dtype, (*frame[:axis], span.sizes[1], *frame[axis:]))


@operator("AppendInPlace", _appended_type, Trait.INTERNAL | Trait.STATEFUL)
def _append(tape: ndarray, span: ndarray, *parts: ndarray, axis: int, tape_axis: int) -> ndarray:
    """Write `parts` into `tape` itself, from the position `span[0]`, and give its first `span[1]`.

    Whoever makes such a node sees to it that the tape is long enough.
    """
    frames, (start, length) = np.moveaxis(tape, tape_axis, 0), span.tolist()
    for part in parts:
        frames[start : start + part.shape[axis]] = np.moveaxis(part, axis, 0)
        start += part.shape[axis]
    return np.moveaxis(frames[:length], 0, axis)


def _frames_type(_: InferenceContext, x: Value, span: Value, *, axis: int, step: int) -> TensorType:
    assert span.sizes
    return TensorType(x.dtype, with_size(x, axis, span.sizes[1]))


@operator("UncheckedSlice", _frames_type, Trait.INTERNAL | Trait.VIEW)
def _frames(x: ndarray, span: ndarray, *, axis: int, step: int = 1) -> ndarray:
    """`span[1]` positions from `span[0]`: a Slice that is known to fit, so its size stays plain."""
    start, count = span.tolist()
    return np.take(x, start + step * np.arange(count), axis)
