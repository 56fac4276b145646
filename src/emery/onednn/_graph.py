"""A graph of operations, which oneDNN divides into partitions."""

from collections.abc import Iterable
from ctypes import c_uint8, c_void_p
from typing import Self

from emery.base.errors import ModelError
from emery.base.toposort import topological_order
from emery.onednn._enums import CPU_ENGINE, MathMode, Policy
from emery.onednn._library import Handle, call, query, query_list
from emery.onednn._op import Op
from emery.onednn._partition import Partition


class Graph(Handle):
    """A graph of ops for the CPU. Add the ops, call `finalize`, and then `get_partitions`.

    `fpmath_mode` allows f32 to be computed as `bf16`, `f16`, `tf32` or `any`.
    """

    def __init__(self, ops: Iterable[Op] = (), *, fpmath_mode: str = "strict") -> None:
        mode = MathMode(fpmath_mode).code
        self._create("graph_graph", "graph_graph_create_with_fpmath_mode", CPU_ENGINE, mode)
        self._op_inputs: dict[int, tuple[int, ...]] = {}  # The input tensors of each op, all by id.
        self._producers: dict[int, int] = {}  # The op that produces each tensor, by id.
        self._policy: Policy | None = None
        for op in ops:
            self.add_op(op)

    def add_op(self, op: Op) -> Self:
        """Add a copy of `op`. Later changes to it do not affect the graph."""
        if not isinstance(op, Op):
            raise ModelError(f"an Op is needed, not {type(op).__name__}")
        if self.is_finalized():
            raise ModelError(f"{op} cannot be added to a finalized graph")
        if op.id in self._op_inputs:  # The library would silently drop it.
            raise ModelError(f"the graph already has an op with the id of {op}")
        if produced := self._producers.keys() & op._output_ids:
            raise ModelError(f"two ops produce the tensor {min(produced)}; the second is {op}")
        action = f"add {op}, whose inputs, outputs and attributes must fit its kind"
        call("graph_add_op", self._handle, op._handle, action=action)
        self._op_inputs[op.id] = tuple(op._input_ids)
        self._producers |= dict.fromkeys(op._output_ids, op.id)
        return self

    def finalize(self) -> Self:
        """Validate the graph and close it to further ops."""
        # This raises on a cycle, on which the library would hang.
        topological_order(self._op_inputs, self._producers_for)
        call("graph_graph_finalize", self._handle, action="finalize the graph")
        return self

    def is_finalized(self) -> bool:
        """Whether `finalize` has been called."""
        return bool(query("graph_graph_is_finalized", c_uint8, self._handle))

    def get_partitions(self, policy: Policy | str = "fusion") -> list[Partition]:
        """Partition the graph, and return the partitions in an order in which they can run.

        The policy `debug` gives each op its own partition. A graph can use only one policy.
        """
        if not self.is_finalized():
            raise ModelError("finalize the graph before asking for its partitions")
        if self._policy is None:
            call(
                "graph_graph_filter",
                self._handle,
                Policy(policy).code,
                action="partition the graph",
            )
            self._policy = Policy(policy)
        elif self._policy != Policy(policy):
            raise ModelError(
                f"the graph was partitioned with the policy {self._policy}; make a new one"
            )
        names = "graph_graph_get_partition_num", "graph_graph_get_partitions"
        return [Partition(handle, self) for handle in query_list(*names, c_void_p, self._handle)]

    def _producers_for(self, op_id: int) -> list[int]:
        return [
            self._producers[tensor_id]
            for tensor_id in self._op_inputs[op_id]
            if tensor_id in self._producers
        ]
