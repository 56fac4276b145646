"""Converters from TFLite's operators to the IR's."""

from emery.formats.tflite.operators import (  # noqa: F401  (importing a family fills the table)
    arithmetic,
    detection,
    layers,
    movement,
    recurrent,
    stablehlo,
)
from emery.formats.tflite.operators.registry import CONVERTERS, convert

__all__ = ["CONVERTERS", "convert"]
