"""Emery compiles a neural network to machine code for the CPU that it runs on.

Start with `load`, which returns a `Model`. The public interface is the names in `__all__`, and the
packages `emery.batch` and `emery.compat`. Every other subpackage is private.
"""

from emery import _moved, functional, onednn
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
