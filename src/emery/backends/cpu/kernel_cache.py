"""The kernels of one plan, which become less specialized as they grow in number."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

from emery.backends.cpu.kernels.builder import KernelSpec
from emery.base import tuning
from emery.base.target import Target
from emery.codegen.routine import Routine
from emery.passes.fusion import FusionGroup
from emery.plan.kernel import Kernel

# It is given each new routine as soon as that is generated, as `Compilation.add` can be.
RoutineSink = Callable[[list[Routine]], None]


class KernelCache:
    """Generates each spec's kernel once, and bounds the number of distinct routines."""

    def __init__(self, target: Target, on_routines: RoutineSink | None = None) -> None:
        self._target, self._on_routines = target, on_routines
        self._kernels: dict[KernelSpec, Kernel] = {}
        self._routines: dict[Routine, Routine] = {}
        self._patterns: set[Hashable] = set()

    @property
    def embeds_scalars(self) -> bool:
        """Whether a formula's scalars are embedded in its code, or else read from memory."""
        return len(self._routines) < tuning.MAX_ROUTINES_WITH_SCALARS

    def kernel(self, spec: KernelSpec) -> Kernel:
        if (kernel := self._kernels.get(spec)) is None:
            embeds_sizes = len(self._routines) < tuning.MAX_ROUTINES_WITH_SIZES
            kernel = spec.generate(self._target._replace(embeds_sizes=embeds_sizes))
            if self._on_routines and kernel.routine not in self._routines:
                self._on_routines([kernel.routine])
            # Kernels with equal code share one routine.
            routine = self._routines.setdefault(kernel.routine, kernel.routine)
            kernel = self._kernels[spec] = replace(kernel, routine=routine)
        return kernel

    def limit_fusions(self, groups: Iterable[FusionGroup]) -> Iterator[FusionGroup]:
        """Yield the groups, unfusing those with a new pattern once there are too many."""
        for group in groups:
            if len(group.nodes) == 1 or self._admit(_fusion_pattern(group)):
                yield group
            else:
                yield from (FusionGroup([n], n if n is group.anchor else None) for n in group.nodes)

    def _admit(self, pattern: Hashable) -> bool:
        """Record a pattern unless the limit is reached, and return whether it is recorded."""
        if len(self._patterns) < tuning.MAX_FUSION_PATTERNS:
            self._patterns.add(pattern)
        return pattern in self._patterns


def _fusion_pattern(group: FusionGroup) -> Hashable:
    """A key for a group's operators and the edges between them."""
    indices = {node.output: index for index, node in enumerate(group.nodes)}
    return tuple((node.op.name, *map(indices.get, node.operands)) for node in group.nodes)
