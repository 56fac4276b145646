"""onnxruntime's other name for its extension module."""

from emery.compat.onnxruntime.capi.onnxruntime_pybind11_state import *
