"""ONNX's protobuf messages, without the rest of the `onnx` package.

Importing the package takes several times as long as loading a model. Its generated module is
self-contained, and protobuf returns the same classes however often that module is executed.
"""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING


def _import_generated_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", folders or [])
    if not spec or not spec.loader:
        raise ModuleNotFoundError("Emery needs the package `onnx`", name="onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as onnx
else:
    onnx = _import_generated_module()

__all__ = ["onnx"]
