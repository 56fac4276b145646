"""One definition per operator, by family. `OPERATORS` holds them all, by their ONNX names."""

from emery.ops import (  # noqa: F401  (importing a family fills the table)
    activation,
    arithmetic,
    indexing,
    linear,
    logic,
    movement,
    normalization,
    reduction,
    shapes,
    spatial,
)
from emery.ops.table import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
