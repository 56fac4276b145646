"""How each operator is streamed. One that is absent here must treat each frame alone."""

from emery.streaming.rules import (  # noqa: F401  (importing a family fills the table)
    cuts,
    recurrent,
    shapes,
    windows,
)
from emery.streaming.rules.per_frame import per_frame
from emery.streaming.rules.table import RULES, Call, Operand

__all__ = ["RULES", "Call", "Operand", "per_frame"]
