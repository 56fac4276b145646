"""How each operator is streamed. One that is absent here must treat each frame alone."""

from emery.passes.streaming.rules import cuts, recurrent, shapes, windows  # noqa: F401  (importing a family fills the table)
from emery.passes.streaming.rules.per_frame import per_frame
from emery.passes.streaming.rules.registry import RULES, Call, Operand

__all__ = ["RULES", "Call", "Operand", "per_frame"]
