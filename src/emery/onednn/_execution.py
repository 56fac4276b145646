"""Engines, streams, tensors with data, and compiled partitions.

The library trusts every pointer and size that it is given, so all are checked here first.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, byref, c_size_t, c_void_p
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from emery.base.errors import (
    BackendError,
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
    VariableNotFoundError,
)
from emery.onednn._enums import CPU_ENGINE, IN_ORDER_STREAM
from emery.onednn._library import Handle, call
from emery.onednn._logical_tensor import LogicalTensor, Struct, checked_id, checked_tensors
from emery.onednn._threads import run_on_lasting_thread

if TYPE_CHECKING:
    from emery.onednn._graph import Partition

Item = TypeVar("Item", LogicalTensor, "Tensor")


class InplacePair(ctypes.Structure):
    _fields_ = (("input_id", c_size_t), ("output_id", c_size_t))


def _handle_of(item: Any, kind: type[Handle]) -> c_void_p:
    if not isinstance(item, kind):
        raise ModelError(f"a oneDNN {kind.__name__} is needed, not {type(item).__name__}")
    return item._handle


class Engine(Handle):
    """All share one engine of the library, which aborts if a stream meets another's partition."""

    _shared: ClassVar[dict[int, c_void_p]] = {}

    def __init__(self, kind: str = "cpu", index: int = 0) -> None:
        if kind != "cpu":
            raise BackendError(f"only the engine 'cpu' is available, not {kind!r}")
        number = checked_id(index)
        if number.value not in self._shared:
            handle = c_void_p()
            call("engine_create", byref(handle), CPU_ENGINE, number)
            self._shared.setdefault(number.value, handle)
        self._handle = self._shared[number.value]


class Stream(Handle):
    def __init__(self, engine: Engine) -> None:
        handle = _handle_of(engine, Engine)
        self._create("stream", "stream_create", handle, IN_ORDER_STREAM)

    def wait(self) -> None:
        call("stream_wait", self._handle)


class Tensor(Handle):
    """A logical tensor over the memory of `array`, which is never copied.

    Without one, new zeros are made. For an opaque layout, `array` is a vector of bytes.
    """

    def __init__(
        self, logical_tensor: LogicalTensor, engine: Engine, array: np.ndarray | None = None
    ) -> None:
        (self._logical,) = checked_tensors([logical_tensor])
        shape, dtype, strides = logical_tensor._array_form
        if array is None:
            memory = np.zeros(max(logical_tensor.get_mem_size(), 1), np.uint8)
            array = np.ndarray(shape, dtype, memory, strides=strides)
        _check_array(array, logical_tensor, shape, dtype, strides)
        self._array = array.view()  # Nobody can resize an array while a view of it lives.
        arguments = byref(logical_tensor._struct), _handle_of(engine, Engine)
        data = c_void_p(array.ctypes.data)
        self._create("graph_tensor", "graph_tensor_create", *arguments, data)

    @property
    def id(self) -> int:
        return self._logical.id

    @property
    def logical_tensor(self) -> LogicalTensor:
        return self._logical

    @property
    def array(self) -> np.ndarray:
        return self._array.view()


def _check_array(array: Any, tensor: LogicalTensor, shape: Any, dtype: Any, strides: Any) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != dtype:
        came = getattr(array, "dtype", type(array).__name__)
        raise DtypeMismatchError(f"{tensor} needs an array of {dtype}, not {came}")
    if array.shape != shape:
        raise DimensionMismatchError(f"{tensor} needs the shape {shape}, not {array.shape}")
    if not array.flags.aligned or _steps(shape, array.strides) != _steps(shape, strides):
        raise DimensionMismatchError(
            f"{tensor} needs aligned memory with the strides {strides}, not {array.strides}"
        )


def _steps(shape: Any, strides: Any) -> list[int]:
    """The strides that are ever taken."""
    return [
        stride for size, stride in zip(shape, strides, strict=True) if size > 1 and 0 not in shape
    ]


def _in_port_order(given: Iterable[Item], ids: Sequence[int], side: str) -> list[Item]:
    by_id = {item.id: item for item in given}
    if by_id.keys() != set(ids):
        raise VariableNotFoundError(
            f"the partition's {side} have the ids {sorted(set(ids))}, but {sorted(by_id)} came"
        )
    return [by_id[number] for number in ids]


class CompiledPartition(Handle):
    """`Partition.compile` makes these."""

    def __init__(
        self,
        partition: Partition,
        inputs: Iterable[LogicalTensor],
        outputs: Iterable[LogicalTensor],
        engine: Engine,
    ) -> None:
        if not partition.is_supported():
            raise BackendError(f"oneDNN does not support {partition}")
        self._input_ids = [port.id for port in partition.get_input_ports()]
        self._output_ids = [port.id for port in partition.get_output_ports()]
        inputs = _in_port_order(checked_tensors(inputs), self._input_ids, "inputs")
        outputs = _in_port_order(checked_tensors(outputs), self._output_ids, "outputs")
        for tensor in inputs:
            if tensor.layout == "any" and None not in (tensor.get_dims() or [None]):
                continue
            tensor.get_mem_size()  # It refuses an input that is not fully described.
        kind = "graph_compiled_partition"
        self._create(kind, f"{kind}_create", partition._handle, parents=(partition,))
        # The library writes what it infers into these, so it gets copies.
        copies = [[Struct.from_buffer_copy(t._struct) for t in side] for side in (inputs, outputs)]
        call(
            "graph_partition_compile",
            partition._handle,
            self._handle,
            *_counted([ctypes.addressof(struct) for struct in copies[0]]),
            *_counted([ctypes.addressof(struct) for struct in copies[1]]),
            _handle_of(engine, Engine),
            doing=f"compile {partition} for {inputs}",
        )
        self._ports = {number: self._query(number) for number in self._input_ids + self._output_ids}

    def query_logical_tensor(self, id: int) -> LogicalTensor:
        """An input or output, with the sizes and layout that compiling settled."""
        if id not in self._ports:
            raise VariableNotFoundError(
                f"the partition has the ports {list(self._ports)}, not {id!r}"
            )
        return self._ports[id]

    def get_inplace_ports(self) -> list[tuple[int, int]]:
        """The ids of each input and output that may share their memory."""
        count, pairs = c_size_t(), POINTER(InplacePair)()
        call("graph_compiled_partition_get_inplace_ports", self._handle, byref(count), byref(pairs))
        return [(pairs[i].input_id, pairs[i].output_id) for i in range(count.value)]

    def execute(self, stream: Stream, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """Tensors are matched to ports by id. The outputs are ready when this returns."""
        inputs, outputs = list(inputs), list(outputs)
        for tensor in (*inputs, *outputs):
            _handle_of(tensor, Tensor)
        inputs = _in_port_order(inputs, self._input_ids, "inputs")
        outputs = _in_port_order(outputs, self._output_ids, "outputs")
        for tensor in (*inputs, *outputs):
            _check_same_form(tensor.logical_tensor, self._ports[tensor.id])
        for tensor in outputs:
            if not tensor._array.flags.writeable:
                raise ModelError(f"the array of the output {tensor.logical_tensor} is read-only")
        arguments = (
            _handle_of(stream, Stream),
            *_counted([tensor._handle for tensor in inputs]),
            *_counted([tensor._handle for tensor in outputs]),
        )
        name, doing = "graph_compiled_partition_execute", "execute the partition"
        run_on_lasting_thread(partial(call, name, self._handle, *arguments, doing=doing))
        stream.wait()  # The arrays need not outlive this call.

    def _query(self, number: int) -> LogicalTensor:
        struct = Struct()
        name = "graph_compiled_partition_query_logical_tensor"
        call(name, self._handle, c_size_t(number), byref(struct))
        return LogicalTensor(struct, is_settled=True)


def _counted(pointers: list[Any]) -> tuple[c_size_t, Any]:
    return c_size_t(len(pointers)), (c_void_p * len(pointers))(*pointers)


def _check_same_form(given: LogicalTensor, compiled: LogicalTensor) -> None:
    def form(tensor: LogicalTensor) -> tuple:
        dims, strides = tensor.get_dims(), tensor.get_strides()
        return dims, tensor.get_layout_id(), strides and _steps(dims, strides)

    if given is compiled:
        return
    if given.dtype != compiled.dtype:
        raise DtypeMismatchError(f"{given} came, but the partition was compiled for {compiled}")
    if form(given) != form(compiled):
        raise DimensionMismatchError(
            f"{given} with strides {given.get_strides()} came, but the partition was compiled "
            f"for {compiled} with strides {compiled.get_strides()}"
        )
