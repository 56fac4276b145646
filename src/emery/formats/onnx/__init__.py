"""The ONNX front end."""

from emery.formats.onnx.source import OnnxSource

__all__ = ["OnnxSource"]
