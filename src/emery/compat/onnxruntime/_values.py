"""OrtValue and IOBinding, over NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from emery.base import tuning
from emery.base.errors import unknown_name_error
from emery.base.locks import import_lock
from emery.compat.onnxruntime._descriptions import tensor_text
from emery.compat.onnxruntime._devices import OrtMemoryInfo, check_device
from emery.compat.onnxruntime._omissions import explains_omissions


def _dtype(element: Any) -> np.dtype:
    """The dtype for a NumPy type or an ONNX code."""
    if not isinstance(element, int):
        return np.dtype(element)
    # Imported late, here and below, since a session of a cached model needs no protobuf.
    with import_lock:
        from emery.formats.onnx.tensors import element_type
    return element_type(element)


def _array_at(
    address: int, dtype: np.dtype, shape: Sequence[int], owner: object = None
) -> np.ndarray:
    """View the caller's memory as a writable array, which keeps `owner` alive."""
    if dtype.hasobject:
        raise RuntimeError("strings cannot be bound by their address")
    if not address:
        if math.prod(shape):
            raise RuntimeError("the buffer's address is null")
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": tuple(shape), "typestr": f"V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


@explains_omissions
class OrtValue:
    """A tensor that shares its NumPy array with the caller, or a result of another kind."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: np.ndarray,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, onnx_element_type: int
    ) -> OrtValue:
        return cls(data.view(_dtype(int(onnx_element_type))))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Share the memory of a contiguous tensor that speaks DLPack, or of its capsule."""
        if hasattr(data, "__dlpack__"):
            array = np.from_dlpack(data)
        else:
            array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: data))
        if not array.flags.c_contiguous:
            raise RuntimeError("an OrtValue can share only a contiguous tensor")
        # NumPy makes the array read-only unless the producer has the newest protocol.
        return cls(_array_at(array.ctypes.data, array.dtype, array.shape, array))

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise RuntimeError("this OrtValue holds no tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return tensor_text(self.numpy().dtype)

    def element_type(self) -> int:
        with import_lock:
            from emery.formats.onnx.tensors import element_code
        return element_code(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        current, new = self.numpy(), np.asarray(data)
        if (current.dtype, current.size) != (new.dtype, new.size):
            raise RuntimeError(
                f"{new.dtype}{list(new.shape)} cannot replace {current.dtype}{list(current.shape)}"
            )
        current[...] = new.reshape(current.shape)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


@explains_omissions
class IOBinding:
    """The inputs and output buffers that are bound for `run_with_iobinding`.

    Inputs are read when the session runs. Large outputs are computed in their buffers, unless
    those overlap an input. The others are copied afterwards.
    """

    def __init__(self, session: Any) -> None:
        inputs = *session.get_inputs(), *session.get_overridable_initializers()
        self._input_names = {item.name for item in inputs}
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        if name not in self._input_names:
            raise RuntimeError(unknown_name_error("input", name, sorted(self._input_names)))
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, _dtype(element_type), shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise ValueError("a buffer needs its `element_type` and `shape`")
        else:
            self._buffers[name] = OrtValue(_array_at(buffer_ptr, _dtype(element_type), shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        pairs = self._buffers.items()
        return [self._results.get(name) or buffer or OrtValue(None) for name, buffer in pairs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value._value.copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Do nothing: on a CPU, no transfer is ever pending."""

    def synchronize_outputs(self) -> None:
        """Do nothing: on a CPU, no transfer is ever pending."""

    def _large_buffers(self) -> dict[str, np.ndarray]:
        arrays = ((name, buffer.numpy()) for name, buffer in self._buffers.items() if buffer)
        return {n: array for n, array in arrays if array.nbytes >= tuning.MIN_DIRECT_OUTPUT_BYTES}

    def _receive(self, results: list[Any]) -> None:
        """Copy each result into its bound buffer, or keep it if it has none."""
        self._results = {}
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._results[name] = OrtValue(result)
                continue
            target = buffer.numpy()
            if target.shape != result.shape or target.dtype != result.dtype:
                raise RuntimeError(
                    f"output {name!r} is {result.dtype}{list(result.shape)}, "
                    f"but its buffer is {target.dtype}{list(target.shape)}"
                )
            target[...] = result  # NumPy skips this if they are the same memory.
