"""The streaming rules. An operator without one must treat each frame independently."""

from emery.passes.streaming.rules import recurrent, shapes, slicing, windows  # noqa: F401  (importing a module registers its rules)
from emery.passes.streaming.rules.per_frame import stream_per_frame
from emery.passes.streaming.rules.registry import RULES, RuleContext

__all__ = ["RULES", "RuleContext", "stream_per_frame"]
