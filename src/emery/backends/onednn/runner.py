"""Run one oneDNN partition, compiling it for each new set of input shapes."""

import functools
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

import emery.onednn as onednn
from emery.base import tuning
from emery.base.dtypes import F32
from emery.base.locks import fork_safe_lock
from emery.ir.graph import Node, Value
from emery.onednn._library import call
from emery.onednn._threads import limit_openmp_threads

_first_pid: list[int] = []  # The process that first ran a partition.
_per_thread = threading.local()


@functools.cache
def prepare_library() -> onednn.Engine:
    """Configure oneDNN's caches, once, and return the engine."""
    # Reordered weights are kept from run to run, and freed with their model.
    call("graph_set_constant_tensor_cache", 1)
    call("graph_set_compiled_partition_cache_capacity", 0)
    return onednn.Engine()


class PartitionRunner:
    """Runs a partition on arrays, and caches its compilations for the latest input shapes."""

    def __init__(
        self,
        partition: onednn.Partition,
        members: list[Node],
        inputs: list[Value],
        outputs: list[Value],
        ids: Mapping[Value | Node, int],
        threads: int,
    ) -> None:
        self._partition, self._threads = partition, threads
        # Each input's id and whether it is constant, and each output's id and rank.
        self._inputs = [(ids[value], value.array is not None) for value in inputs]
        self._outputs = [(ids[value], value.rank) for value in outputs]
        # What `_run_empty` needs of the nodes, which would themselves keep the graph alive.
        self._members = [
            (n.op, n.attributes, [v and ids[v] for v in n.inputs], ids[n.output]) for n in members
        ]
        # Some of these, such as Clip's limits, are attributes to oneDNN and so not inputs.
        self._scalars = {
            ids[v]: v.array.copy()
            for n in members
            for v in n.operands
            if v.array is not None and v.size == 1
        }
        self._compiled: dict[Any, onednn.CompiledPartition] = {}
        self._lock = fork_safe_lock()

    def run(self, *arrays: Any) -> list[np.ndarray]:
        """Compute the partition's outputs. This is the `evaluate` of its node's operator."""
        if not all(array.size for array in arrays):
            return self._run_empty(arrays)
        engine = prepare_library()
        arrays = tuple(map(np.atleast_1d, arrays))  # Scalars were declared as vectors of one.
        if not hasattr(_per_thread, "stream"):
            _per_thread.stream = onednn.Stream(engine)
        threads = _usable_threads(self._threads)
        with limit_openmp_threads(threads):
            compiled = self._compile(tuple(array.shape for array in arrays), threads)

            def tensor(tensor_id: int, array: np.ndarray) -> onednn.Tensor:
                return onednn.Tensor(compiled.query_logical_tensor(tensor_id), engine, array)

            shapes: list[Any] = [
                compiled.query_logical_tensor(n).get_dims() for n, _ in self._outputs
            ]
            results = [np.empty(shape, F32) for shape in shapes]
            compiled.execute(
                _per_thread.stream,
                map(tensor, (tensor_id for tensor_id, _ in self._inputs), arrays),
                map(tensor, (tensor_id for tensor_id, _ in self._outputs), results),
            )
        return results

    def _compile(
        self, shapes: tuple[tuple[int, ...], ...], threads: int
    ) -> onednn.CompiledPartition:
        with self._lock:
            if (shapes, threads) not in self._compiled:
                inputs = [
                    onednn.LogicalTensor.new_with_dims(
                        tensor_id, F32, shape, "strided", "constant" if is_constant else "variable"
                    )
                    for (tensor_id, is_constant), shape in zip(self._inputs, shapes, strict=True)
                ]
                outputs = [
                    onednn.LogicalTensor.create(n, F32, r, "strided") for n, r in self._outputs
                ]
                if len(self._compiled) >= tuning.MAX_ONEDNN_SHAPES:
                    del self._compiled[next(iter(self._compiled))]
                compiled = self._partition.compile(inputs, outputs, prepare_library())
                self._compiled[shapes, threads] = compiled
            return self._compiled[shapes, threads]

    def _run_empty(self, arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        """Evaluate the nodes in NumPy when an input is empty.

        oneDNN rejects most empty tensors, and there is next to nothing to compute.
        """
        values = self._scalars | {
            tensor_id: a for (tensor_id, _), a in zip(self._inputs, arrays, strict=True)
        }
        for op, attributes, inputs, output in self._members:
            operands = [None if tensor_id is None else values[tensor_id] for tensor_id in inputs]
            (values[output],) = op.run(operands, attributes, [F32])
        return [values[tensor_id] for tensor_id, _ in self._outputs]


def _usable_threads(threads: int) -> int:
    """The threads to use: one in a forked child, since OpenMP's pool does not survive a fork."""
    if not _first_pid:
        _first_pid.append(os.getpid())
    return threads if _first_pid[0] == os.getpid() else 1
