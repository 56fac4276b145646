"""Graph optimizations that hold for any target. The graph stays runnable after every pass."""

from emery.passes.pipeline import PASSES, lower_precision, optimize, simplify_portably

__all__ = ["PASSES", "lower_precision", "optimize", "simplify_portably"]
