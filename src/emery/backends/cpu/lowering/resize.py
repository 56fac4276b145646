"""Lower the parts of a Resize that are no other operator."""

from collections.abc import Sequence

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.interpolate import Interpolate, Interpolation
from emery.backends.cpu.kernels.loops import axis_strides
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.ir.graph import Node
from emery.plan.strides import Access
from emery.plan.views import View


@lowers("ResizeSizes", binds_symbols=True)
def _resize_sizes(builder: PlanBuilder, node: Node) -> None:
    builder.bind(node.new_symbols, builder.view(node.operands[0]))


def interpolation_of(source: View, axis: int, taps: Sequence[View]) -> Interpolation:
    """Describe an interpolation to a kernel that loops over the axes of its result."""
    strides = (*source.strides[:axis], 0, *source.strides[axis + 1 :])
    accesses = (Access(t.dtype, axis_strides(axis, len(strides), t.strides[0])) for t in taps)
    return Interpolation(
        Access(source.dtype, strides), tuple(accesses), source.shape[axis], source.strides[axis]
    )


@lowers("Interpolate", epilogue=True)
def _interpolate(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source, *taps = map(builder.view, node.operands)
    formula, operands = epilogue.build()
    interpolation = interpolation_of(source, node.attributes["axis"], taps)
    spec = Interpolate(node.output.shape, interpolation, formula)
    builder.add_kernel(spec, [source, *taps, *operands])
