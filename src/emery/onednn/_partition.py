"""A partition of a graph, and its compiled form."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, byref, c_size_t, c_uint8, c_void_p
from functools import partial
from typing import Any, TypeVar

from emery.base.errors import (
    BackendError,
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
    VariableNotFoundError,
)
from emery.onednn._execution import Engine, Stream, Tensor, effective_strides, handle_of
from emery.onednn._library import Handle, call, query, query_list
from emery.onednn._logical_tensor import LogicalTensor, LogicalTensorStruct, validate_tensors
from emery.onednn._threads import run_on_persistent_thread

Item = TypeVar("Item", LogicalTensor, Tensor)


class InplacePair(ctypes.Structure):
    """The C struct `dnnl_graph_inplace_pair_t`."""

    _fields_ = (("input_id", c_size_t), ("output_id", c_size_t))


class Partition(Handle):
    """A subgraph that oneDNN compiles and runs as one. `Graph.get_partitions` makes these."""

    def __init__(self, handle: int, graph: Handle) -> None:
        self._own("graph_partition", c_void_p(handle), graph)
        self.id: int = query("graph_partition_get_id", c_size_t, self._handle)

    def is_supported(self) -> bool:
        """Whether oneDNN can compile it. If not, the caller must run its ops some other way."""
        return bool(query("graph_partition_is_supported", c_uint8, self._handle))

    def get_ops(self) -> list[int]:
        """The ids of its ops."""
        names = "graph_partition_get_op_num", "graph_partition_get_ops"
        return list(query_list(*names, c_size_t, self._handle))

    def get_input_ports(self) -> list[LogicalTensor]:
        """The logical tensors that it reads."""
        return self._ports("input")

    def get_output_ports(self) -> list[LogicalTensor]:
        """The logical tensors that it writes."""
        return self._ports("output")

    def compile(
        self, inputs: Iterable[LogicalTensor], outputs: Iterable[LogicalTensor], engine: Engine
    ) -> CompiledPartition:
        """Compile for these logical tensors, which are matched to the ports by id.

        Outputs may leave their sizes and layouts for oneDNN to choose.
        """
        return CompiledPartition(self, inputs, outputs, engine)

    def __repr__(self) -> str:
        return f"Partition({self.id}, ops {self.get_ops()})"

    def _ports(self, side: str) -> list[LogicalTensor]:
        name = f"graph_partition_get_{side}_ports"
        return list(
            map(LogicalTensor, query_list(f"{name}_num", name, LogicalTensorStruct, self._handle))
        )


class CompiledPartition(Handle):
    """A partition compiled for certain shapes and layouts. `Partition.compile` makes these."""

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
        inputs = _in_port_order(validate_tensors(inputs), self._input_ids, "inputs")
        outputs = _in_port_order(validate_tensors(outputs), self._output_ids, "outputs")
        for tensor in inputs:
            if tensor.layout == "any" and None not in (tensor.get_dims() or [None]):
                continue  # Its dims are known, and the library will choose its layout.
            tensor.get_mem_size()  # This rejects an input that is not fully described.
        kind = "graph_compiled_partition"
        self._create(kind, f"{kind}_create", partition._handle, parents=(partition,))
        # The library writes what it infers into these, so it gets copies.
        copies = [
            [LogicalTensorStruct.from_buffer_copy(t._struct) for t in side]
            for side in (inputs, outputs)
        ]
        call(
            "graph_partition_compile",
            partition._handle,
            self._handle,
            *_count_and_array([ctypes.addressof(struct) for struct in copies[0]]),
            *_count_and_array([ctypes.addressof(struct) for struct in copies[1]]),
            handle_of(engine, Engine),
            action=f"compile {partition} for {inputs}",
        )
        self._ports = {
            port_id: self._query_port(port_id) for port_id in self._input_ids + self._output_ids
        }

    def query_logical_tensor(self, id: int) -> LogicalTensor:
        """The input or output with this id, with the sizes and layout that compilation chose."""
        if id not in self._ports:
            raise VariableNotFoundError(
                f"the partition has the ports {list(self._ports)}, not {id!r}"
            )
        return self._ports[id]

    def get_inplace_ports(self) -> list[tuple[int, int]]:
        """The pairs of an input's and an output's id that may share memory."""
        count, pairs = c_size_t(), POINTER(InplacePair)()
        call("graph_compiled_partition_get_inplace_ports", self._handle, byref(count), byref(pairs))
        return [(pairs[i].input_id, pairs[i].output_id) for i in range(count.value)]

    def execute(self, stream: Stream, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """Run on tensors that are matched to the ports by id, and wait for the outputs."""
        inputs, outputs = list(inputs), list(outputs)
        for tensor in (*inputs, *outputs):
            handle_of(tensor, Tensor)
        inputs = _in_port_order(inputs, self._input_ids, "inputs")
        outputs = _in_port_order(outputs, self._output_ids, "outputs")
        for tensor in (*inputs, *outputs):
            _check_matches(tensor.logical_tensor, self._ports[tensor.id])
        for tensor in outputs:
            if not tensor._array.flags.writeable:
                raise ModelError(f"the array of the output {tensor.logical_tensor} is read-only")
        arguments = (
            handle_of(stream, Stream),
            *_count_and_array([tensor._handle for tensor in inputs]),
            *_count_and_array([tensor._handle for tensor in outputs]),
        )
        name, action = "graph_compiled_partition_execute", "execute the partition"
        run_on_persistent_thread(partial(call, name, self._handle, *arguments, action=action))
        stream.wait()  # The arrays need not outlive this call.

    def _query_port(self, port_id: int) -> LogicalTensor:
        struct = LogicalTensorStruct()
        name = "graph_compiled_partition_query_logical_tensor"
        call(name, self._handle, c_size_t(port_id), byref(struct))
        return LogicalTensor(struct, is_settled=True)


def _in_port_order(given: Iterable[Item], ids: Sequence[int], side: str) -> list[Item]:
    """Order the tensors as the ports' `ids`. They must have exactly those ids."""
    by_id = {item.id: item for item in given}
    if by_id.keys() != set(ids):
        raise VariableNotFoundError(
            f"the partition's {side} have the ids {sorted(set(ids))}, not {sorted(by_id)}"
        )
    return [by_id[port_id] for port_id in ids]


def _count_and_array(pointers: list[Any]) -> tuple[c_size_t, Any]:
    """A list of pointers as two C arguments: its length, and an array."""
    return c_size_t(len(pointers)), (c_void_p * len(pointers))(*pointers)


def _check_matches(given: LogicalTensor, compiled: LogicalTensor) -> None:
    """Raise unless a tensor has the dtype, dims and layout that the partition was compiled for."""

    def layout_of(tensor: LogicalTensor) -> tuple:
        dims, strides = tensor.get_dims(), tensor.get_strides()
        return dims, tensor.get_layout_id(), strides and effective_strides(dims, strides)

    if given is compiled:
        return
    if given.dtype != compiled.dtype:
        raise DtypeMismatchError(f"got {given}, but the partition was compiled for {compiled}")
    if layout_of(given) != layout_of(compiled):
        raise DimensionMismatchError(
            f"got {given} with strides {given.get_strides()}, but the partition was compiled "
            f"for {compiled} with strides {compiled.get_strides()}"
        )
