"""The CPU backend: it lowers an optimized graph to a plan of generated kernels."""

from emery.backends.cpu.control_flow import has_kernel
from emery.backends.cpu.lowering.convolution import faster_in_f32
from emery.backends.cpu.planner import fused_groups, plan_native, plan_reference

__all__ = ["faster_in_f32", "fused_groups", "has_kernel", "plan_native", "plan_reference"]
