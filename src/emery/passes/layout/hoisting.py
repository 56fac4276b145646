"""Hoist operators above views, to where they have less to compute or fuse with a producer."""

import math

import numpy as np

from emery.base import tuning
from emery.base.dim import Shape
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules

RULES = Rules()


def _static_suffix(shape: Shape, multiple_of: int) -> tuple[int, ...] | None:
    """The shortest static suffix of `shape` whose element count is a multiple of `multiple_of`."""
    suffix: tuple[int, ...] = ()
    for size in reversed(shape):
        if math.prod(suffix) % multiple_of == 0 or not isinstance(size, int):
            break
        suffix = (size, *suffix)
    return (
        suffix
        if 0 < math.prod(suffix) <= tuning.MAX_HOISTED_ELEMENTS
        and math.prod(suffix) % multiple_of == 0
        else None
    )


def _constant_before_reshape(
    constant: np.ndarray, source: Shape, result: Shape
) -> np.ndarray | None:
    """Convert a constant that broadcasts over a Reshape's result to one for its source."""
    if constant.size == 1:
        return constant.reshape(())
    first = next(axis for axis, size in enumerate(constant.shape) if size != 1)
    # The constant repeats with the period of these axes, which the source's last axes must share.
    period = result[first - constant.ndim :]
    if not constant.size or not all(isinstance(size, int) for size in period):
        return None
    sizes = [size for size in period if isinstance(size, int)]
    suffix = _static_suffix(source, math.prod(sizes) or 1)
    # Expanded over several axes, it would take more memory than the fusion saves.
    if suffix is None or (
        math.prod(suffix) > constant.size and sum(size > 1 for size in suffix) > 1
    ):
        return None
    return np.resize(np.broadcast_to(constant.reshape(constant.shape[first:]), sizes), suffix)


@RULES.on(Trait.ELEMENTWISE)
def hoist_above_reshape(rewriter: Rewriter, node: Node) -> Value | None:
    """Apply an elementwise operator before a Reshape, where it can fuse with the producer.

    f(Reshape(x), constants) -> Reshape(f(x, constants'))
    """
    varying = [value for value in node.operands if value.array is None]
    if len(varying) != 1:
        return None
    reshaped, reshape = varying[0], varying[0].producer
    if reshaped.shape != node.output.shape or not rewriter.has_one_use(reshaped):
        return None
    if not reshape or reshape.op.name != "Reshape":
        return None
    source = reshape.operands[0]
    hoisted = {reshaped: source}
    for value in node.operands:
        if value.array is not None:
            array = _constant_before_reshape(value.array, source.shape, reshaped.shape)
            if array is None:
                return None
            hoisted[value] = rewriter.constant(array)
    result = rewriter.op(
        node.op.name, *(value and hoisted[value] for value in node.inputs), **node.attributes
    )
    return rewriter.reshape(result, node.output.shape)


@RULES.on(Trait.ELEMENTWISE)
def hoist_above_expand(rewriter: Rewriter, node: Node) -> Value | None:
    """Apply an elementwise operator before a broadcast, as of a mask to every query.

    f(Expand(x), y) -> Expand(f(x, y))
    """
    sources = {
        value: value.producer.operands[0]
        if value.producer and value.producer.op.name == "Expand"
        else value
        for value in node.operands
    }
    shape = node.output.shape
    pairs = (
        pair for x in sources.values() for pair in zip(x.shape[::-1], shape[::-1], strict=False)
    )
    if all(x is value for value, x in sources.items()) or any(
        size not in (1, full_size) for size, full_size in pairs
    ):
        return None
    result = rewriter.op(
        node.op.name, *(value and sources[value] for value in node.inputs), **node.attributes
    )
    return rewriter.op("Expand", result, [*shape])


@RULES.on("Softmax")
def hoist_softmax_above_reshape(rewriter: Rewriter, node: Node) -> Value | None:
    """Apply a Softmax over the last axis before a Reshape that keeps that axis.

        Softmax(Reshape(x)) -> Reshape(Softmax(x))

    Conversion from old opsets flattens Softmax's input, which would hide an attention pattern.
    """
    reshape = node.operands[0].producer
    if (
        not reshape
        or reshape.op.name != "Reshape"
        or node.attributes["axis"] not in (-1, node.output.rank - 1)
    ):
        return None
    source = reshape.operands[0]
    if source.shape[-1:] != node.output.shape[-1:] or not rewriter.has_one_use(reshape.output):
        return None
    return rewriter.reshape(rewriter.op("Softmax", source), node.output.shape)
