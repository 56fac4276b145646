"""The ONNX front end."""

from emery.formats.onnx import experimental  # noqa: F401  It registers its adapters.
from emery.formats.onnx.graphs import SourceNode
from emery.formats.onnx.reader import read_onnx
from emery.formats.onnx.source import OnnxSource

__all__ = ["OnnxSource", "SourceNode", "read_onnx"]
