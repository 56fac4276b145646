"""Emery compiles a neural network to machine code for the CPU that it runs on.

The names in `__all__` are the public interface. Every other subpackage is private.
"""

from emery import functional, onednn
from emery.api.bound_model import BoundModel
from emery.api.builders import Builder, ModelBuilder
from emery.api.custom_ops import register_op
from emery.api.dims import Dim
from emery.api.load import load
from emery.api.model import Model
from emery.api.model_data import ModelData
from emery.api.profile_table import VariableProfileTable, VariableProfileTableBuilder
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
from emery.quantising import QuantizationReport, quantize
from emery.reports.profile import Profile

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
