"""Lower the parts of a Resize that are no other operator."""

from collections.abc import Mapping, Sequence

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.loops import axis_strides
from emery.backends.cpu.kernels.resize import Interpolate, InterpolatedAxis, Interpolation
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.ir.graph import Node
from emery.ops.interpolation import tap_axes, taps_by_axis
from emery.plan.strides import Access
from emery.plan.views import View


@lowers("ResizeSizes", binds_symbols=True)
def _resize_sizes(builder: PlanBuilder, node: Node) -> None:
    builder.bind(node.new_symbols, builder.view(node.operands[0]))


def interpolation_of(source: View, taps: Mapping[int, Sequence[View]]) -> Interpolation:
    """Describe an interpolation by each axis's taps, to a kernel that loops over its result."""
    rank = len(source.shape)
    axes = tuple(
        InterpolatedAxis(
            tuple(Access(tap.dtype, axis_strides(axis, rank, tap.strides[0])) for tap in group),
            source.shape[axis],
            source.strides[axis],
        )
        for axis, group in taps.items()
    )
    strides = tuple(0 if axis in taps else stride for axis, stride in enumerate(source.strides))
    return Interpolation(Access(source.dtype, strides), axes)


@lowers("Interpolate", "Downsample", epilogue=True)
def _interpolate(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source, *taps = map(builder.view, node.operands)
    formula, operands = epilogue.build()
    interpolation = interpolation_of(source, taps_by_axis(taps, tap_axes(node.attributes, taps)))
    spec = Interpolate(node.output.shape, interpolation, formula)
    builder.add_kernel(spec, [source, *taps, *operands])
