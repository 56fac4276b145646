"""Converters from TFLite's operators to the IR's."""

from emery.formats.tflite.operators import arithmetic, detection, layers, movement
from emery.formats.tflite.operators.registry import CONVERTERS, convert

__all__ = ["CONVERTERS", "arithmetic", "convert", "detection", "layers", "movement"]
