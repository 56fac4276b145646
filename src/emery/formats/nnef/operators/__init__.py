"""NNEF's operators and tract's, each in terms of the IR's."""

from emery.formats.nnef.operators import (  # noqa: F401  (importing a family fills the table)
    arithmetic,
    movement,
    recurrent,
    windows,
)
from emery.formats.nnef.operators.registry import CONVERTERS, as_tensor, convert, element_type

__all__ = ["CONVERTERS", "as_tensor", "convert", "element_type"]
