"""Converters from TensorFlow's ops to the IR's operators."""

from emery.formats.tensorflow.operators import (  # noqa: F401  (importing a family fills the table)
    arithmetic,
    layers,
    lists,
    movement,
    random,
    vision,
)
from emery.formats.tensorflow.operators.registry import CONVERTERS, OUTPUT_NAMES, convert

__all__ = ["CONVERTERS", "OUTPUT_NAMES", "convert"]
