"""Engines, streams, and tensors with data.

The library trusts every pointer and size that it is given, so all are checked here first.
"""

from __future__ import annotations

from ctypes import byref, c_void_p
from typing import Any, ClassVar

import numpy as np

from emery.base.dtypes import U8
from emery.base.errors import (
    BackendError,
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
)
from emery.onednn._enums import CPU_ENGINE, IN_ORDER_STREAM
from emery.onednn._library import Handle, call
from emery.onednn._logical_tensor import LogicalTensor, validate_id, validate_tensors


def handle_of(item: Any, kind: type[Handle]) -> c_void_p:
    """The C handle of a user's argument, which must be an instance of `kind`."""
    if not isinstance(item, kind):
        raise ModelError(f"a oneDNN {kind.__name__} is needed, not {type(item).__name__}")
    return item._handle


class Engine(Handle):
    """A device that partitions run on. Only the CPU is available.

    All instances share one engine of the library, which aborts if a stream is given a partition of
    another engine.
    """

    _shared: ClassVar[dict[int, c_void_p]] = {}

    def __init__(self, kind: str = "cpu", index: int = 0) -> None:
        if kind != "cpu":
            raise BackendError(f"only the engine 'cpu' is available, not {kind!r}")
        number = validate_id(index)
        if number.value not in self._shared:
            handle = c_void_p()
            call("engine_create", byref(handle), CPU_ENGINE, number)
            self._shared.setdefault(number.value, handle)
        self._handle = self._shared[number.value]


class Stream(Handle):
    """An in-order execution queue on an engine."""

    def __init__(self, engine: Engine) -> None:
        handle = handle_of(engine, Engine)
        self._create("stream", "stream_create", handle, IN_ORDER_STREAM)

    def wait(self) -> None:
        """Block until all the work submitted to the stream is done."""
        call("stream_wait", self._handle)


class Tensor(Handle):
    """A logical tensor bound to the memory of `array`, which is never copied.

    Without `array`, zeroed memory is allocated. For an opaque layout, `array` is a vector of bytes.
    """

    def __init__(
        self, logical_tensor: LogicalTensor, engine: Engine, array: np.ndarray | None = None
    ) -> None:
        (self._logical,) = validate_tensors([logical_tensor])
        shape, dtype, strides = logical_tensor._array_layout
        if array is None:
            memory = np.zeros(max(logical_tensor.get_mem_size(), 1), U8)
            array = np.ndarray(shape, dtype, memory, strides=strides)
        _check_array(array, logical_tensor, shape, dtype, strides)
        self._array = array.view()  # Nobody can resize an array while a view of it lives.
        arguments = byref(logical_tensor._struct), handle_of(engine, Engine)
        data = c_void_p(array.ctypes.data)
        self._create("graph_tensor", "graph_tensor_create", *arguments, data)

    @property
    def id(self) -> int:
        """The id of its logical tensor."""
        return self._logical.id

    @property
    def logical_tensor(self) -> LogicalTensor:
        """Its description: id, dtype, dims and layout."""
        return self._logical

    @property
    def array(self) -> np.ndarray:
        """A view of its memory."""
        return self._array.view()


def _check_array(array: Any, tensor: LogicalTensor, shape: Any, dtype: Any, strides: Any) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != dtype:
        actual = getattr(array, "dtype", type(array).__name__)
        raise DtypeMismatchError(f"{tensor} needs an array of {dtype}, not {actual}")
    if array.shape != shape:
        raise DimensionMismatchError(f"{tensor} needs the shape {shape}, not {array.shape}")
    has_strides = effective_strides(shape, array.strides) == effective_strides(shape, strides)
    if not array.flags.aligned or not has_strides:
        raise DimensionMismatchError(
            f"{tensor} needs aligned memory with the strides {strides}, not {array.strides}"
        )


def effective_strides(shape: Any, strides: Any) -> list[int]:
    """The strides that affect addresses: those of axes longer than 1, and none if it is empty."""
    return [
        stride for size, stride in zip(shape, strides, strict=True) if size > 1 and 0 not in shape
    ]
