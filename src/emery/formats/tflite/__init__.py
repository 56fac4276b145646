"""The TFLite front end."""

from emery.formats.tflite.source import is_tflite, read_tflite

__all__ = ["is_tflite", "read_tflite"]
