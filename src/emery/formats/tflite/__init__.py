"""The TFLite front end."""

from emery.formats.tflite.source import read_tflite

__all__ = ["read_tflite"]
