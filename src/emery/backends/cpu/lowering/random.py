"""Lower the random operators. Each first reserves its blocks, in a step of its own."""

import numpy as np

from emery.backends.cpu.kernels import random as kernels
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, PRIMITIVE, U64, short_name
from emery.ir.graph import Node
from emery.ops.random import (
    BLOCKS_PER_ELEMENT,
    DEFAULT_DROPOUT_RATIO,
    FRACTION_BITS,
    integer_seed,
)
from emery.plan.views import Buffer, View


def _reserve(builder: PlanBuilder, node: Node, blocks: Size, *flag: View) -> View:
    """Advance the node's generator, unless there is a false `flag`, and return its former state."""
    state, draw = (
        builder.random_state(integer_seed(node.attributes["seed"])),
        Buffer(U64, (2,)).view,
    )
    builder.add_kernel(
        kernels.ReserveBlocks(blocks, *(view.dtype for view in flag)),
        [state, draw, *flag],
        "reserve",
    )
    return draw


def _reserve_samples(builder: PlanBuilder, node: Node, *flag: View) -> View:
    return _reserve(builder, node, dim.ceil_divide(node.output.size, 2), *flag)


@lowers("RandomNormalLike")
def _normal(builder: PlanBuilder, node: Node) -> None:
    y, attributes = node.output, node.attributes
    spec = kernels.RandomNormal(y.dtype, y.size, attributes["mean"], attributes["scale"])
    builder.add_kernel(spec, [_reserve_samples(builder, node), builder.allocate(y)])


@lowers("RandomUniformLike")
def _uniform(builder: PlanBuilder, node: Node) -> None:
    y, low, high = node.output, node.attributes["low"], node.attributes["high"]
    spec = kernels.RandomUniform(
        y.dtype, y.size, FRACTION_BITS[short_name(y.dtype)], low, high - low
    )
    builder.add_kernel(spec, [_reserve_samples(builder, node), builder.allocate(y)])


@lowers("RandomBits")
def _bits(builder: PlanBuilder, node: Node) -> None:
    draw = _reserve(builder, node, node.operands[0].size * BLOCKS_PER_ELEMENT)
    spec = kernels.RandomWords(node.output.size, node.attributes["stream"])
    builder.add_kernel(spec, [draw, builder.allocate(node.output)])


def _has_primitive_inputs(node: Node) -> bool:
    return all(value.dtype in PRIMITIVE for value in node.operands)


@lowers("Bernoulli", when=_has_primitive_inputs)
def _bernoulli(builder: PlanBuilder, node: Node) -> None:
    source, y = builder.contiguous(builder.view(node.operands[0])), node.output
    spec = kernels.Bernoulli(source.dtype, y.dtype, y.size)
    builder.add_kernel(spec, [_reserve_samples(builder, node), source, builder.allocate(y)])


@lowers("Multinomial")
def _multinomial(builder: PlanBuilder, node: Node) -> None:
    logits, y = builder.contiguous(builder.view(node.operands[0])), node.output
    rows, classes = logits.shape
    sums, fractions = Buffer(F64, logits.shape).view, Buffer(F64, y.shape).view
    draw = _reserve_samples(builder, node)
    builder.add_kernel(kernels.RandomUniform(F64, y.size), [draw, fractions], "draw")
    builder.add_kernel(
        kernels.CumulativeWeights(logits.dtype, rows, classes), [logits, sums], "sums"
    )
    spec = kernels.ChooseClasses(y.dtype, rows, classes, node.attributes["sample_size"])
    builder.add_kernel(spec, [sums, fractions, builder.allocate(y)])


# With a seed of its own, a Dropout draws from NumPy's Mersenne Twister.
@lowers(
    "Dropout", when=lambda node: node.attributes["seed"] is None and _has_primitive_inputs(node)
)
def _dropout(builder: PlanBuilder, node: Node) -> None:
    source = builder.contiguous(builder.view(node.operands[0]))
    ratio, flag = (
        builder.view(value) if (value := node.optional_input(index)) else builder.constant(default)
        for index, default in ((1, np.array(DEFAULT_DROPOUT_RATIO, F32)), (2, np.array(False)))
    )
    spec = kernels.Dropout(source.dtype, ratio.dtype, flag.dtype, node.output.size)
    draw = _reserve_samples(builder, node, flag)
    builder.add_kernel(spec, [draw, source, ratio, flag, *map(builder.allocate, node.outputs)])
