"""Move elementwise work up past views, to where there is less of it or a kernel can take it in."""

import math

import numpy as np

from emery.base.dim import Shape
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules

RULES = Rules()

_MAX_SPREAD_ELEMENTS = 2**16


def _static_tail(shape: Shape, multiple_of: int) -> tuple[int, ...] | None:
    """The fewest last axes whose elements are a multiple of this count."""
    tail: tuple[int, ...] = ()
    for size in reversed(shape):
        if math.prod(tail) % multiple_of == 0 or not isinstance(size, int):
            break
        tail = (size, *tail)
    return (
        tail
        if 0 < math.prod(tail) <= _MAX_SPREAD_ELEMENTS and math.prod(tail) % multiple_of == 0
        else None
    )


def _before_reshape(constant: np.ndarray, source: Shape, result: Shape) -> np.ndarray | None:
    """A constant that repeats along the result repeats along the source too."""
    if constant.size == 1:
        return constant.reshape(())
    first = next(axis for axis, size in enumerate(constant.shape) if size != 1)
    period = result[first - constant.ndim :]
    if not constant.size or not all(isinstance(size, int) for size in period):
        return None
    sizes = [size for size in period if isinstance(size, int)]
    tail = _static_tail(source, math.prod(sizes) or 1)
    # Spread over more axes than one, it would take more memory than the kernel saves.
    if tail is None or (math.prod(tail) > constant.size and sum(size > 1 for size in tail) > 1):
        return None
    return np.resize(np.broadcast_to(constant.reshape(constant.shape[first:]), sizes), tail)


@RULES.on(Trait.ELEMENTWISE)
def lift_over_reshape(rewriter: Rewriter, node: Node) -> Value | None:
    """Apply `f(Reshape(x), constants)` before the Reshape, where it can join the kernel of `x`."""
    varying = [value for value in node.operands if value.array is None]
    if len(varying) != 1:
        return None
    reshaped, reshape = varying[0], varying[0].producer
    if reshaped.shape != node.output.shape or not rewriter.has_one_use(reshaped):
        return None
    if not reshape or reshape.op.name != "Reshape":
        return None
    source = reshape.operands[0]
    moved = {reshaped: source}
    for value in node.operands:
        if value.array is not None:
            if (spread := _before_reshape(value.array, source.shape, reshaped.shape)) is None:
                return None
            moved[value] = rewriter.constant(spread)
    result = rewriter.op(
        node.op.name, *(value and moved[value] for value in node.inputs), **node.attributes
    )
    return rewriter.reshape(result, node.output.shape)


@RULES.on(Trait.ELEMENTWISE)
def lift_over_expand(rewriter: Rewriter, node: Node) -> Value | None:
    """Work on a mask before it is repeated for every query, and not after."""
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
        size not in (1, whole) for size, whole in pairs
    ):
        return None
    result = rewriter.op(
        node.op.name, *(value and sources[value] for value in node.inputs), **node.attributes
    )
    return rewriter.op("Expand", result, [*shape])


@RULES.on("Softmax")
def lift_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """A converter from old opsets flattens its input, which would hide an attention."""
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
