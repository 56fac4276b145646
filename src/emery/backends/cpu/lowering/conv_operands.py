"""The operands of a convolution, as its lowerings share them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.lowering.int16 import (
    widened,
)
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.window import Window
from emery.ir.graph import Node, Value
from emery.ops.checks import require_static
from emery.ops.windows import convolution_window
from emery.plan.views import View


class Convolution(NamedTuple):
    """A convolution node's operands and window."""

    source: View
    window: Window
    weights: Value
    groups: int
    flops: Size
    fill: Value | None  # What the padding holds, if not zeros.

    @classmethod
    def from_node(
        cls, builder: PlanBuilder, node: Node, fill: Value | None = None
    ) -> "Convolution":
        x, weights, *_ = node.operands
        groups, group_channels = node.attributes["group"], weights.shape[1]
        window = window_of(node)
        # The shape rule has required these channels, whatever symbol the input has for them.
        source = replace(builder.view(x), shape=(*x.shape[:-1], group_channels * groups))
        flops = dim.product((2, group_channels, window.tap_count, *node.output.shape))
        return cls(source, window, weights, groups, flops, fill)

    @property
    def is_depthwise(self) -> bool:
        return self.weights.shape[:2] == (self.groups, 1) and self.groups > 1

    def padding(self, builder: PlanBuilder, length: Size, dtype: np.dtype | None = None) -> View:
        """A row of `length` padding values, in the source's dtype or in the i16 made from it."""
        dtype = self.source.dtype if dtype is None else dtype
        value = self.fill.array if self.fill else np.zeros((), self.source.dtype)
        if value is not None:
            return builder.padding_row(value.astype(dtype).reshape(()), require_static(length))
        assert self.fill
        row = builder.view(self.fill).broadcast((length,))
        return builder.materialize(row) if dtype == row.dtype else widened(builder, row)


def window_of(node: Node) -> Window:
    x, weights, *_ = node.operands
    return convolution_window(x.shape[1:-1], weights.shape, node.attributes)
