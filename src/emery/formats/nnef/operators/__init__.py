"""Converters from NNEF's and tract's operations to the IR's operators."""

from emery.formats.nnef.operators import (  # noqa: F401  (importing a family fills the table)
    arithmetic,
    movement,
    recurrent,
    signal,
    transformers,
    windows,
)
from emery.formats.nnef.operators.registry import CONVERTERS, as_tensor, convert, element_type

__all__ = ["CONVERTERS", "as_tensor", "convert", "element_type"]
