"""Emery compiles a neural network to machine code for the CPU that it runs on.

The names in `__all__` are the public interface. Every subpackage is private.
"""

from emery.api.load import load
from emery.api.model import Model
from emery.base.dim import Dim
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

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Dim",
    "DimensionMismatchError",
    "DtypeMismatchError",
    "Error",
    "ExecutionError",
    "LimitError",
    "Model",
    "ModelError",
    "UnsupportedOperatorError",
    "VariableNotFoundError",
    "load",
]
