"""The geometry of a sliding window, shared by the operators and kernels of Conv and pooling."""

import math
from dataclasses import dataclass

from emery.base.dim import Shape


@dataclass(frozen=True)
class Window:
    """A sliding window over an input. Each field has one entry per spatial axis.

    Output position `o` and tap `t` read input position `o*stride + t*dilation - pad_before`.
    """

    input_shape: Shape
    output_shape: Shape
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def is_padded(self) -> bool:
        return any(pad != 0 for pad in self.pads_before + self.pads_after)
