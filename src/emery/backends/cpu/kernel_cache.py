"""The kernels of one plan, which grow more general as they grow in number.

Code made for one layer's own numbers is the fastest, but LLVM takes tens of milliseconds over each
routine. Past these counts, which real models stay well below, further layers share code instead.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from emery.backends.cpu.kernels.builder import KernelSpec
from emery.codegen.routine import Routine
from emery.codegen.target import Target
from emery.passes.fusion import FusionGroup
from emery.plan.kernel import Kernel

MOST_FUSIONS = 128
MOST_ROUTINES_WITH_SCALARS = 256
MOST_ROUTINES_WITH_SIZES = 384


class KernelCache:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._kernels: dict[KernelSpec, Kernel] = {}
        self._routines: dict[Routine, Routine] = {}
        self._fusions: set[Hashable] = set()

    @property
    def embeds_scalars(self) -> bool:
        """Whether a formula's numbers go into its code. If not, they are read from memory."""
        return len(self._routines) < MOST_ROUTINES_WITH_SCALARS

    def kernel(self, spec: KernelSpec) -> Kernel:
        if (kernel := self._kernels.get(spec)) is None:
            embeds_sizes = len(self._routines) < MOST_ROUTINES_WITH_SIZES
            kernel = spec.generate(replace(self._target, embeds_sizes=embeds_sizes))
            routine = self._routines.setdefault(kernel.routine, kernel.routine)  # One text of each.
            kernel = self._kernels[spec] = replace(kernel, routine=routine)
        return kernel

    def limit_fusions(self, groups: Iterable[FusionGroup]) -> Iterator[FusionGroup]:
        """The same groups, except that one of a kind too many is taken apart."""
        for group in groups:
            if len(group.nodes) == 1 or self._admits(_fusion_pattern(group)):
                yield group
            else:
                yield from (FusionGroup([n], n if n is group.anchor else None) for n in group.nodes)

    def _admits(self, fusion: Hashable) -> bool:
        if len(self._fusions) < MOST_FUSIONS:
            self._fusions.add(fusion)
        return fusion in self._fusions


def _fusion_pattern(group: FusionGroup) -> Hashable:
    """Its operators, and which of them read which."""
    numbers = {node.output: number for number, node in enumerate(group.nodes)}
    return tuple((node.op.name, *map(numbers.get, node.operands)) for node in group.nodes)
