"""Lower GridSample, and the sampling that DeformConv is decomposed into."""

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.grid_sampling import Sample
from emery.backends.cpu.kernels.interpolation import TAPS_PER_AXIS, Interpolation
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dtypes import F32
from emery.ir.graph import Node
from emery.plan.views import View

_MAX_CORNERS = 64  # Their code is unrolled.


def _mode(node: Node) -> str:
    return node.attributes.get("mode", "linear").removeprefix("bi")


def _has_kernel(node: Node) -> bool:
    x, coordinates = node.operands
    rank = x.rank - (2 if node.op.name == "GridSampleNHWC" else 3)
    return (
        x.dtype == coordinates.dtype == F32 and TAPS_PER_AXIS[_mode(node)] ** rank <= _MAX_CORNERS
    )


@lowers("GridSampleNHWC", when=_has_kernel, epilogue=True)
def _grid_sample(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source, grid = map(builder.view, node.operands)
    rank, attributes = len(source.shape) - 2, node.attributes
    interpolation = Interpolation(
        _mode(node), attributes["padding_mode"], bool(attributes["align_corners"])
    )
    coordinates = grid.slice(-1, rank - 1, rank, -1)  # A grid lists the last axis first.
    _add_sample(builder, interpolation, source, rank, coordinates, epilogue)


@lowers("SampleGroups", when=_has_kernel, epilogue=True)
def _sample_groups(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source, coordinates = map(builder.view, node.operands)
    interpolation = Interpolation("linear", in_pixels=True)
    _add_sample(builder, interpolation, source, len(source.shape) - 3, coordinates, epilogue)


def _add_sample(
    builder: PlanBuilder,
    interpolation: Interpolation,
    source: View,
    rank: int,
    coordinates: View,
    epilogue: Epilogue,
) -> None:
    """Sample [batch][*image][*groups][channel] at [batch][*points][*groups][axis of the image]."""
    shape, channels = epilogue.output.shape[:-1], source.shape[-1]
    reads = epilogue.output.size * TAPS_PER_AXIS[interpolation.mode] ** rank
    is_sparse = dim.always_at_most(reads * tuning.GATHER_COST_IN_COPIES, dim.product(source.shape))
    gathers = dim.always_at_most(channels, tuning.MIN_SAMPLED_CHANNELS - 1)
    gathers |= is_sparse and not source.has_contiguous_rows
    if not gathers:
        source = builder.contiguous_rows(source)
    planar = (0, len(shape), *range(1, len(shape)))
    formula, operands = epilogue.build(order=planar if gathers else None)
    inner = source.strides[1 + rank :]
    spec = Sample(
        interpolation,
        shape,
        channels,
        image_shape=source.shape[1 : 1 + rank],
        image_strides=source.strides[1 : 1 + rank],
        source_strides=(source.strides[0], *[0] * (len(shape) - len(inner)), *inner),
        coordinate_strides=coordinates.strides,
        gathers=gathers,
        epilogue=formula,
    )
    builder.add_kernel(spec, [source, coordinates, *operands])
