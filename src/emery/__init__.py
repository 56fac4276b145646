"""Emery compiles a neural network to machine code for the CPU that it runs on.

Start with `load`, which returns a `Model`. The public interface is the names in `__all__`, and the
modules `batch`, `compat`, `functional`, `onednn`, `serving` and `text`. Every other one is private.
"""

import importlib as _importlib
import typing as _typing

from emery import _moved
from emery.base.locks import import_lock as _import_lock

if _typing.TYPE_CHECKING:
    from emery import functional, onednn
    from emery.api.custom_ops import register_op
    from emery.api.dims import Dim
    from emery.api.load import load
    from emery.api.menoh.bound_model import BoundModel
    from emery.api.menoh.builders import Builder, ModelBuilder, VariableProfileTableBuilder
    from emery.api.menoh.model_data import ModelData
    from emery.api.menoh.profile_table import VariableProfileTable
    from emery.api.model import Model
    from emery.api.state import State
    from emery.api.stream import Stream
    from emery.base.errors import (
        BackendError,
        DimensionMismatchError,
        DtypeMismatchError,
        Error,
        ExecutionError,
        LimitError,
        ModelError,
        UnsupportedOperatorError,
        VariableNotFoundError,
    )
    from emery.profiling.profile import Profile
    from emery.tools.quantization import QuantizationReport, quantize

_moved.register_moved_modules()

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BoundModel",
    "Builder",
    "Dim",
    "DimensionMismatchError",
    "DtypeMismatchError",
    "Error",
    "ExecutionError",
    "LimitError",
    "Model",
    "ModelBuilder",
    "ModelData",
    "ModelError",
    "Profile",
    "QuantizationReport",
    "State",
    "Stream",
    "UnsupportedOperatorError",
    "VariableNotFoundError",
    "VariableProfileTable",
    "VariableProfileTableBuilder",
    "functional",
    "load",
    "onednn",
    "quantize",
    "register_op",
]

# The module of each public name but the errors. It is imported when the name is first used.
_MODULES = {
    "BoundModel": "api.menoh.bound_model",
    "Builder": "api.menoh.builders",
    "Dim": "api.dims",
    "Model": "api.model",
    "ModelBuilder": "api.menoh.builders",
    "ModelData": "api.menoh.model_data",
    "Profile": "profiling.profile",
    "QuantizationReport": "tools.quantization",
    "State": "api.state",
    "Stream": "api.stream",
    "VariableProfileTable": "api.menoh.profile_table",
    "VariableProfileTableBuilder": "api.menoh.builders",
    "functional": "functional",
    "load": "api.load",
    "onednn": "onednn",
    "quantize": "tools.quantization",
    "register_op": "api.custom_ops",
}

if not _typing.TYPE_CHECKING:  # Type checkers would take any name as defined.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'emery' has no attribute {name!r}")
        with _import_lock:
            module = _importlib.import_module(f"emery.{_MODULES.get(name, 'base.errors')}")
        globals()[name] = module if name in ("functional", "onednn") else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
