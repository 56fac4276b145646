"""Lower the one part of an SVM that is not a product or an elementwise operator."""

from emery.backends.cpu.kernels.pairwise_coupling import PairwiseCoupling
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.ir.graph import Node


@lowers("CoupleProbabilities")
def _couple_probabilities(builder: PlanBuilder, node: Node) -> None:
    pairwise = builder.contiguous(builder.view(node.operands[0]))
    spec = PairwiseCoupling(node.output.shape[0], **node.attributes)
    builder.add_kernel(spec, [pairwise, builder.allocate(node.output)])
