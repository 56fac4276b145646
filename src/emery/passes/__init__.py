"""Target-independent graph optimizations. The graph stays runnable after every pass."""

from emery.passes.pipeline import PASSES, lower_precision, optimize, simplify_portably

__all__ = ["PASSES", "lower_precision", "optimize", "simplify_portably"]
