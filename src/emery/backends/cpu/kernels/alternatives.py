"""Choose between kernels by a size that is known only at run time."""

from dataclasses import dataclass, replace

from emery.backends.cpu.kernels.builder import KernelSpec
from emery.base import dim
from emery.base.dim import Size
from emery.base.target import Target
from emery.plan.kernel import Kernel


def at_most(size: Size, limit: Size) -> Size:
    """1 where `size <= limit`, and otherwise 0."""
    return dim.minimum(dim.maximum(limit + 1 - size, 0), 1)


@dataclass(frozen=True)
class Switched:
    """A kernel that has its work where the size `is_on` is 1, and none where that is 0."""

    spec: KernelSpec
    is_on: Size

    def generate(self, target: Target) -> Kernel:
        kernel = self.spec.generate(target)
        return replace(kernel, units=kernel.units * self.is_on)
